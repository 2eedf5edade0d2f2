/* The native methods of Digits.java. */
#include <jni.h>

#include "digits.h"

JNIEXPORT jint JNICALL Java_Digits_stateBytes(JNIEnv *env, jclass type) {
    return DIGITS_STATE_BYTES;
}

JNIEXPORT jobjectArray JNICALL Java_Digits_classes(JNIEnv *env, jclass type) {
    static const char *const names[] = DIGITS_CLASSES;
    jclass string = (*env)->FindClass(env, "java/lang/String");
    jobjectArray classes = (*env)->NewObjectArray(env, DIGITS_CLASS_COUNT, string, NULL);
    for (int i = 0; classes && i < DIGITS_CLASS_COUNT; i++) {
        (*env)->SetObjectArrayElement(env, classes, i, (*env)->NewStringUTF(env, names[i]));
    }
    return classes;
}

JNIEXPORT void JNICALL Java_Digits_reset(JNIEnv *env, jclass type, jobject state) {
    digits_reset((*env)->GetDirectBufferAddress(env, state));
}

/* It gives -1 for an input of another size. */
JNIEXPORT jint JNICALL Java_Digits_predict(
    JNIEnv *env, jclass type, jobject state, jfloatArray input, jfloatArray output) {
    float x[DIGITS_INPUT_SIZE], y[DIGITS_OUTPUT_SIZE];
    if ((*env)->GetArrayLength(env, input) != DIGITS_INPUT_SIZE) return -1;
    (*env)->GetFloatArrayRegion(env, input, 0, DIGITS_INPUT_SIZE, x);
    const int status = digits_predict((*env)->GetDirectBufferAddress(env, state), x, y);
    if (status == 0) (*env)->SetFloatArrayRegion(env, output, 0, DIGITS_OUTPUT_SIZE, y);
    return status;
}
