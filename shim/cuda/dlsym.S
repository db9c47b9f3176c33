// The dlsym hook. glibc scopes RTLD_NEXT and RTLD_DEFAULT by the return address, so a lookup that
// is not ours must reach the next dlsym by a jump, with the caller's return address still in place.
// No compiler promises that. GpumemRouteDlsym, in lookup.cc, makes the decision.

        .text
        .globl  dlsym
        .type   dlsym, %function
        .p2align 4
dlsym:
        .cfi_startproc
#if defined(__x86_64__)
        endbr64
        mov     (%rsp), %rdx
        sub     $24, %rsp
        .cfi_adjust_cfa_offset 24
        mov     %rdi, (%rsp)
        mov     %rsi, 8(%rsp)
        call    GpumemRouteDlsym
        mov     (%rsp), %rdi
        mov     8(%rsp), %rsi
        add     $24, %rsp
        .cfi_adjust_cfa_offset -24
        test    %rdx, %rdx
        jz      1f
        jmp     *%rdx
1:      ret
#else
#error "gpumem supports x86-64 only"
#endif
        .cfi_endproc
        .size   dlsym, . - dlsym

        .section .note.GNU-stack, "", %progbits
