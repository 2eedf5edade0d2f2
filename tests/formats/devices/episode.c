/* The self-test, and then an episode of Gymnasium's Pendulum that starts hanging down. */
#include "policy.h"

void report(float value);

static policy_state state;

void episode(void) {
    float seen[POLICY_INPUT_SIZE], torque[POLICY_OUTPUT_SIZE], angle = 3, speed = 0;
    report((float)policy_self_test(&state, seen, torque));
    for (int step = 0; step < 200; step++) {
        /* The angle stays small, for libm's sake. */
        angle -= 6.2831853f * floorf(angle / 6.2831853f + 0.5f);
        seen[0] = cosf(angle), seen[1] = sinf(angle), seen[2] = speed;
        report((float)policy_predict(&state, seen, torque));
        for (int i = 0; i < 3; i++) report(seen[i]);
        report(torque[0]);
        speed += 0.05f * (15 * seen[1] + 3 * torque[0]);
        speed = speed > 8 ? 8 : speed < -8 ? -8 : speed;
        angle += 0.05f * speed;
    }
}
