"""The CDNA pipelines that we schedule, `scheduled` and `decode`. IREE compiles them as they are.

kernel      the plan, and what a workgroup does from start to end
tile        where a workgroup's tile lies, and a lane's place in it
buffer      buffer descriptors, which guard the edges of the matrices
loader      from global memory to LDS: the steps of K, and their edges
gathering   the loaders of factors whose lines are picked by indices
scales      a quantised factor's scales, and their table in LDS
widening    the loaders that make narrow weights 16-bit floats
lds         how a factor's tile lies in LDS, and the reads of its fragments
product     from fragments, through matrix instructions, to the accumulators
scaled_products   the same for two quantised factors
turns       the main loop of `scheduled`, in which two groups of waves take turns
streaming   the main loop of `decode`, which keeps several steps of loads in flight
arrival     adds the slices of K within the launch, for `decode`
epilogue    from the accumulators, through the traced function, to the outputs
sides       its loads of Ds and stores of outputs
reduction   reductions of a wave's part of a tile
"""
