ENTRY(start32)

SECTIONS {
    . = 1M;
    .note : { KEEP(*(.note.Xen)) }
    .text : { *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.got .data .data.*) }
    /* The loader clears it. */
    .bss : { *(.bss .bss.*) }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
