"""int8 and int4, weight by weight, before lowering: the target's passes then choose the kernels."""
