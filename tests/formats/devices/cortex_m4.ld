/* The link fails unless all fits in FLASH_BYTES, and in a stack and STATE_BYTES of RAM. */
MEMORY {
    flash (rx) : ORIGIN = 0, LENGTH = FLASH_BYTES
    ram (rw) : ORIGIN = 0x20000000, LENGTH = STACK_BYTES + STATE_BYTES
}
ENTRY(start)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > flash
    .stack (NOLOAD) : { stack_bottom = .; . += STACK_BYTES; stack_top = .; } > ram
    .bss (NOLOAD) : { *(.bss*) *(.data*) } > ram
}
