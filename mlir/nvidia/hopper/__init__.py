"""The Hopper pipelines: persistent, warp-specialised kernels on TMA and wgmma.

IREE has no lowering for Hopper, so we schedule these ourselves and IREE compiles them as they are.

    kernel      the roles of the warpgroups, and the plan
    scheduler   which tiles a thread block takes, in an order that suits L2
    ring        the stages of shared memory that pass from the producer to the consumers
    loader      TMA loads of A and B
    main_loop   wgmma
    epilogue    from the accumulators, through the traced function, to the outputs
    staging     its operands that pass through shared memory
    tail        adds the slices of the last wave's tiles, within the launch
    workspace   where tensor maps and those slices are kept
    tensor_map  TMA descriptors, built on the device
"""
