// Runs the episode in a WebAssembly module, and prints last where its data ends.
const report = (value) => console.log(value);
const env = { report, sine: Math.sin, cosine: Math.cos };
const code = new WebAssembly.Module(require("fs").readFileSync(process.argv[2]));
const { exports: own } = new WebAssembly.Instance(code, { env });
own.episode();
report(own.__data_end.value);
