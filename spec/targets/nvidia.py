"""The NVIDIA GPUs: one row of facts each."""

from dataclasses import dataclass

from epigemm.spec.dtypes import BF16, E4M3, E5M2, F16, DType
from epigemm.spec.targets.hardware import Gpu, MatrixErrors, MatrixInstruction, Target
from epigemm.spec.targets.rates import Rates


@dataclass(frozen=True, kw_only=True)
class NvidiaGpu(Gpu):
    driver: str = "cuda"
    wave_size: int = 32
    instructions: tuple[MatrixInstruction, ...] = (
        MatrixInstruction("NV_MMA_SYNC_F32_16x8x16_F16", F16, (16, 8, 16)),
        MatrixInstruction("NV_MMA_SYNC_F32_16x8x16_BF16", BF16, (16, 8, 16)),
    )
    architecture: str  # as PTX names it
    ptx: int  # the oldest version that assembles, because a driver refuses any newer than its own
    has_wgmma: bool = False

    def linalg_operand_type(self, product: DType) -> DType:
        """The type that `linalg` multiplies in. fp8 is widened to f16, which holds it exactly."""
        return F16 if product.is_fp8 else product

    def runs_on(self, device: Target) -> bool:
        # PTX is forward compatible, except with the "a" suffix. sm_80 is the oldest that we take.
        portable = not self.architecture.endswith("a")
        return super().runs_on(device) or (portable and device.driver == self.driver)


# The limits are in the CUDA C++ Programming Guide, "Compute Capabilities". sm_80 code also serves
# sm_86 and sm_89, so it keeps to their 99 KiB of shared memory.
# The H100's rates are fitted to measurements of its SXM model. The A100's are from its datasheet,
# or scaled from those.
# fmt: off
SM_80 = NvidiaGpu(
    name="sm_80", products=("a100",), architecture="sm_80", ptx=70, fp8=(),
    compute_units=108, shared_bytes=99 * 1024, matrix_flops=312e12,
    rates=Rates(units=108, bandwidth=1.9e12, cache_bandwidth=4e12, unit_bandwidth=60e9,
                unit_operations=60e9, latency=0.8e-6, launch=2.5e-6),
)
SM_90 = NvidiaGpu(
    name="sm_90", products=("sm_90a", "h100", "h200"), architecture="sm_90a", ptx=83,
    fp8=(E4M3, E5M2), has_wgmma=True,
    # wgmma sums fp8 products in about 14 bits. Our kernels move the sum to f32 every 128 of them.
    fp8_errors=MatrixErrors(short_sum_error=2.0**-9),
    compute_units=132, shared_bytes=227 * 1024, matrix_flops=989e12,
    rates=Rates(units=132, bandwidth=3e12, cache_bandwidth=16e12, unit_bandwidth=140e9,
                unit_operations=130e9, latency=1e-6, launch=1.8e-6, boost=0.062),
)
# fmt: on
