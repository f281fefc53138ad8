"""Tables for the fused-MoE kernels of vLLM and SGLang. `layer` imports no torch."""
