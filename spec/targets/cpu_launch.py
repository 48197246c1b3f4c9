"""The interface between the runtime and the launcher that our own CPU kernels carry.

Stored kernels depend on it, so any change needs new names for the routines.
"""

from enum import IntEnum

# launch(team, plan, buffers) runs a call's kernels in order. A plan is 64-bit words: the address of
# the kernels' constants, the number of kernels, and the function and the workgroups of each.
LAUNCH = "launch_v1"
SERVE = "serve_v1"  # serve(team) is the life of a worker thread
JOIN = "join_v1"  # join(team) is the part of one OpenMP thread in a kernel
ROUTINES = (LAUNCH, SERVE, JOIN)  # they are exported in this order, after the kernel

RESERVATION = 8  # a thread takes this many workgroups at a time, as IREE's workers do


class Field(IntEnum):
    """The 64-bit words of a team, in cache lines of eight that follow who writes them."""

    MEMORY = 0  # the local memory of the first thread, which the others' follows
    MEMORY_STEP = 1
    SYSCALL = 2  # the C library's `syscall`, as a kernel links to nothing
    FUTEX = 3  # the number of that system call
    YIELD = 4  # `sched_yield`
    THREAD_NUMBER = 5  # `omp_get_thread_num`
    STARTED = 6  # the workers that have taken their local memory
    STOP = 7  # set to end the workers

    THREADS = 8  # the most that this call may use
    PARALLEL = 9  # `GOMP_parallel` if this call is to run on OpenMP's threads, else 0

    FUNCTION = 16
    WORKGROUPS = 17
    DISPATCH_STATE = 18  # the start of IREE's struct, of which our kernels read only the next two
    CONSTANTS = 21
    BUFFERS = 22

    GENERATION = 24  # it changes when there is news, and sleeping workers wait on it
    SEATS = 25  # how many workers may enter the kernel that is running
    AWAKE = 32
    INSIDE = 40
    NEXT = 48  # the first workgroup that nobody has taken


TEAM_WORDS = 56
