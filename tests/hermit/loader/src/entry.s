// Turns on long mode and calls `main` with PVH's start info. Hermit goes on using these tables. It
// expects them at their physical addresses, and low memory in pages of 2 MiB. The first of those
// has small pages, where it puts the code that starts the other cores.

.text
.code32
.global entry32
entry32:
    lgdt [descriptors_place]
    lea eax, [level4]
    mov cr3, eax
    mov eax, {cr4}
    mov cr4, eax
    mov ecx, 0xc0000080 // EFER
    mov eax, {efer}
    xor edx, edx
    wrmsr
    mov eax, {cr0}
    mov cr0, eax
    lea esp, [stack]
    push 8
    lea eax, [entry64]
    push eax
    retf
.code64
entry64:
    xor eax, eax
    mov ss, eax
    lea rsp, [rip + stack]
    mov edi, ebx
    call {main}

.data
.balign 4096
level4:
    .quad level3 + {table}
    .balign 4096
level3:
    .quad level2 + {table}
    .balign 4096
level2:
    .quad level1 + {table}
    .set page, 1
    .rept 511
    .quad page << 21 | {large_page}
    .set page, page + 1
    .endr
level1:
    .set page, 0
    .rept 512
    .quad page << 12 | {table}
    .set page, page + 1
    .endr
descriptors:
    .quad 0, {code_segment}
descriptors_place:
    .word 15
    .long descriptors

// Hermit starts on the same stack, and moves up by its kernel stack's size first.
.bss
.balign 4096
    .skip 256 * 1024
stack:
    .skip 64 * 1024

.text
