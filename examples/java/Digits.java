import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;

/** An exported model in Java 8 or later. Each thread needs an instance of its own. */
public final class Digits {
    static {
        System.loadLibrary("digits");
    }

    private static final String[] CLASSES = classes();

    private final ByteBuffer state = ByteBuffer.allocateDirect(stateBytes());

    public Digits() {
        reset(state);
    }

    /** The name of the most likely class, for 8 by 8 pixels from 0 to 16. */
    public String classify(float[] pixels) {
        float[] scores = new float[CLASSES.length];
        int status = predict(state, pixels, scores);
        if (status != 0) {
            throw new IllegalArgumentException("The model refused its input: status " + status);
        }
        int best = 0;
        for (int i = 1; i < scores.length; i++) {
            best = scores[i] > scores[best] ? i : best;
        }
        return CLASSES[best];
    }

    /** Classifies each line of numbers on the standard input. */
    public static void main(String[] arguments) throws IOException {
        Digits model = new Digits();
        BufferedReader lines = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = lines.readLine()) != null; ) {
            String[] words = line.split(" ");
            float[] pixels = new float[words.length];
            for (int i = 0; i < words.length; i++) {
                pixels[i] = Float.parseFloat(words[i]);
            }
            System.out.println(model.classify(pixels));
        }
    }

    private static native int stateBytes();

    private static native String[] classes();

    private static native void reset(ByteBuffer state);

    private static native int predict(ByteBuffer state, float[] input, float[] output);
}
