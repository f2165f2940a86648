// From PVH's 32-bit entry to `main` in long mode, with the first 4 GiB mapped at their own
// addresses. `ebx` points to the start info.

.set CR4_PAE, 1 << 5
.set EFER, 0xc0000080
.set EFER_LONG_MODE, 1 << 8
.set CR0_PAGING, 1 << 31
.set CODE_SEGMENT, 8
.set WRITABLE_PAGE, 0x03
.set UNCACHED, 0x18
.set HUGE, 0x80

.text
.code32
.global start32
start32:
    mov $CR4_PAE, %eax
    mov %eax, %cr4
    mov $top_table, %eax
    mov %eax, %cr3
    mov $EFER, %ecx
    rdmsr
    or $EFER_LONG_MODE, %eax
    wrmsr
    mov %cr0, %eax
    or $CR0_PAGING, %eax
    mov %eax, %cr0
    lgdt segments_pointer
    ljmp $CODE_SEGMENT, $start64
.code64
start64:
    xor %eax, %eax
    mov %eax, %ss
    mov $stack_top, %esp
    mov %ebx, %edi
    call {main}

.data
.balign 4096
top_table:
    .quad gigabytes + WRITABLE_PAGE
    .balign 4096
gigabytes:
    .quad HUGE | WRITABLE_PAGE, (1 << 30) | HUGE | WRITABLE_PAGE
    // Configuration space, BARs, the APIC and the HPET.
    .quad (2 << 30) | UNCACHED | HUGE | WRITABLE_PAGE, (3 << 30) | UNCACHED | HUGE | WRITABLE_PAGE
    .balign 4096
segments:
    .quad 0, 0x00209a0000000000
segments_pointer:
    .word segments_pointer - segments - 1
    .long segments

.bss
.balign 16
    .skip 256 * 1024
stack_top:

.text
