"""The Hopper pipelines: persistent, warp-specialised kernels on TMA and wgmma.

IREE has no lowering for Hopper, so we schedule these ourselves and IREE compiles them as they are.

    kernel      the roles of the warpgroups, and the plan
    block       what the warps of a thread block share
    scheduler   which tiles a thread block takes, in an order that suits L2
    ring        the stages of shared memory that pass from the producer to the consumers
    producer    the warpgroup that keeps the ring full
    loader      its TMA loads of A and B
    assistant   its other warps, which load what TMA cannot
    copies      loads with cp.async that lay out a step as TMA would
    scales      the tables of scales, which have a ring of their own
    consumer    a warpgroup that multiplies tiles and stores them
    head_start  the first steps, which the consumers load themselves
    main_loop   wgmma, with both factors in shared memory
    promotion   the same for fp8 and for two quantised factors, whose sums move to f32
    widening    the loop for narrow weights, which are widened in registers
    tail        adds the slices of the last wave's tiles, within the launch
    epilogue    from the accumulators, through the traced function, to the outputs
    staging     its operands that pass through shared memory
    workspace   where tensor maps and the tail's sums are kept
    tensor_map  TMA descriptors, built on the device
"""
