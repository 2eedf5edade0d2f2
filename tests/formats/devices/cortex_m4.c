/* A bare Cortex-M4 with no C runtime. It prints through semihosting, and last its stack's depth. */
#include <stdint.h>

#define PAINT 0xdeadbeef

extern uint32_t stack_bottom[], stack_top[];
void episode(void);

static void host(int operation, const void *argument) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

void report(float value) {
    union { float real; uint32_t bits; } x = {value};
    char text[10];
    for (int i = 0; i < 8; i++) text[i] = "0123456789abcdef"[x.bits >> (28 - 4 * i) & 15];
    text[8] = '\n', text[9] = 0;
    host(0x04, text);
}

static void __attribute__((noinline)) run(void) {
    volatile uint32_t *word = stack_bottom;
    while (word < stack_top - 16) *word++ = PAINT;
    episode();
    for (word = stack_bottom; *word == PAINT;) word++;
    report((float)(4 * (stack_top - word)));
    host(0x18, (void *)0x20026); /* exit with 0 */
}

void start(void) {
    *(volatile uint32_t *)0xe000ed88 |= 15 << 20; /* switch the floating-point unit on */
    __asm__ volatile("dsb\nisb");
    run();
}

static void fault(void) {
    host(0x18, (void *)0x20023); /* exit with 1 */
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {start, fault, fault}};
