"""The `mma` pipeline: cp.async, ldmatrix and mma.sync over several stages, for Ampere and later.

It is the loop of CUTLASS's multistage kernels. Each thread block takes one tile, and every warp
both copies and multiplies. f32 and i32 go through the same loop with plain FMAs.

    kernel      the plan, which tile a block takes, and the order of its phases
    groups      the search for a tile's group of rows
    panels      how a window of a matrix lies in shared memory, and how threads copy it there
    loader      the copies of A and B for one step of K
    products    a warp's fragments and its multiplications: on the tensor cores, or with FMAs
    quantized   the same for quantised factors
    scales      their tables of scales in the stages
    main_loop   the stages, and how the copies and the multiplications overlap
    teams       warps that share the K of a thin tile
    epilogue    from the accumulators, through the traced function, to the outputs
    staging     its operands that pass through shared memory
"""
