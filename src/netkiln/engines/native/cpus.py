"""CPUs by LLVM's names.

LLVM ends the process on a name that has no 64-bit mode, and on an instruction that is missing from
the named CPU's scheduling model, as with `oryon-1` and `ampere1b`. So it gets only the `TUNED`.
"""

_TUNED = {
    "avx512": """x86-64-v4 skylake-avx512 cascadelake cooperlake cannonlake icelake-client
        icelake-server tigerlake rocketlake sapphirerapids emeraldrapids graniterapids
        graniterapids-d znver4 znver5""",
    "avx2": """x86-64-v3 haswell broadwell skylake alderlake raptorlake meteorlake arrowlake
        arrowlake-s lunarlake pantherlake gracemont sierraforest grandridge clearwaterforest
        znver1 znver2 znver3""",
    "sse2": """x86-64 x86-64-v2 nehalem westmere sandybridge ivybridge silvermont goldmont
        goldmont-plus tremont""",
    "neon": """apple-m1 apple-m2 apple-m3 apple-m4 apple-m5 cortex-a53 cortex-a55 cortex-a72
        cortex-a76 cortex-a78 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2""",
}
_PLAIN = {
    "avx512": "diamondrapids novalake",
    "avx2": "bdver4 knl knm wildcatlake",
    "sse2": "amdfam10 bdver1 bdver2 bdver3 bonnell btver1 btver2 core2 k8 nocona penryn",
    "neon": """a64fx ampere1 ampere1a ampere1b ampere1c apple-a7 apple-a8 apple-a9 apple-a10
        apple-a11 apple-a12 apple-a13 apple-a14 apple-a15 apple-a16 apple-a17 apple-a18 apple-a19
        c1-nano c1-premium c1-pro c1-ultra carmel cobalt-100 cortex-a34 cortex-a35 cortex-a57
        cortex-a65 cortex-a65ae cortex-a73 cortex-a75 cortex-a76ae cortex-a77 cortex-a78ae
        cortex-a78c cortex-a320 cortex-a510 cortex-a520 cortex-a520ae cortex-a710 cortex-a715
        cortex-a720 cortex-a720ae cortex-a725 cortex-r82 cortex-r82ae cortex-x1 cortex-x1c cortex-x2
        cortex-x3 cortex-x4 cortex-x925 exynos-m3 exynos-m4 exynos-m5 falkor fujitsu-monaka gb10
        grace kryo neoverse-e1 neoverse-n3 neoverse-v3 neoverse-v3ae olympus oryon-1 saphira
        thunderx thunderx2t99 thunderx3t110 tsv110""",
}

TUNED = {cpu: target for target, cpus in _TUNED.items() for cpu in cpus.split()}
"""Those whose instructions LLVM orders for that very CPU, each with its widest target."""

KNOWN = TUNED | {cpu: target for target, cpus in _PLAIN.items() for cpu in cpus.split()}
"""The others get their target's plain code."""
