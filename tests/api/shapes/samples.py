"""Invented lines in each format, with the problems that they stand for."""

import epigemm as eg
from epigemm import Operand

SCALAR, ROWS, COLUMNS = (Operand("f32", axes=axes) for axes in ("", "m", "n"))


def linear(m, n, k, dtype, **more):
    return eg.Problem(m, n, k, a=dtype, **more)


def bias(dtype, **more):
    return Operand(dtype, axes="n", **more)


LT = (
    "hipblaslt-bench --api_method c -m 96 -n 24 -k 64 --lda 64 --ldb 64 --ldc 96 --ldd 96  "
    "--stride_a 0 --stride_b 0 --stride_c 0 --stride_d 0  --alpha 1.000000 --beta 0.000000 "
    "--transA T --transB N --batch_count 1 --scaleA 0 --scaleB 0  --a_type bf16_r --b_type bf16_r "
    "--c_type bf16_r --d_type bf16_r --scale_type f32_r --bias_type f32_r  --compute_type f32_r "
    "--algo_method index --solution_index -17 --activation_type none --any_stride --iters 0"
)
PLAIN = linear(24, 96, 64, "bf16")
BLOCK_SCALED = eg.Problem(
    24,
    256,
    384,
    a=Operand("fp8", block=(1, 128)),
    b=Operand("fp8", "C", block=(128, 128)),
    e="bf16",
)
PROFILE = (
    "- { function: matmul, M: 96, N: 24, K: 64, lda: 64, ldb: 64, ldc: 96, ldd: 96, alpha: 1.0, "
    "beta: 0, transA: T, transB: N, bias_vector: false, gradient: false, a_type: bf16_r, "
    "b_type: bf16_r, d_type: bf16_r, bias_type: f32_r, kernel_name: Cijk_MT64x64, call_count: 9 }"
)

# By format: a file's name, its text and its problems.
FILES = {
    "tunableop": (
        "tunableop_results0.csv",
        "Validator,PT_VERSION,2.7.0\nValidator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-\n"
        "GemmAndBiasTunableOp_BFloat16_TN,tn_96_24_64_ld_64_64_96,Gemm_Hipblaslt_77,0.011\n"
        "GemmTunableOp_BFloat16_TN,tn_96_24_64,Default,inf\n",
        [linear(24, 96, 64, "bf16", ds=[bias("bf16")], epilogue="acc + d0"), PLAIN],
    ),
    "hipblaslt": ("hipblaslt.log", f"loading the model\n{LT}\nstep 1\n{LT}\n", [PLAIN]),
    "rocblas": (
        "rocblas.log",
        "./rocblas-bench -f gemm_ex --transposeA T --transposeB N -m 96 -n 24 -k 64 --alpha 1 "
        "--a_type bf16_r --lda 64 --b_type bf16_r --ldb 64 --beta 0 --c_type bf16_r --ldc 96 "
        "--d_type bf16_r --ldd 96 --compute_type f32_r --algo 0 --flags 0\n",
        [PLAIN],
    ),
    "profile": ("profile.yaml", f"{PROFILE}\n", [PLAIN]),
    "aiter": (
        "mine.csv",
        "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n"
        "24,96,64,False,torch.bfloat16,torch.bfloat16,False,False\n"
        "24,1024,64,True,torch.bfloat16,torch.float32,False,True\t\n",
        [PLAIN, linear(24, 1024, 64, "bf16", ds=[bias("f32")], e="f32", epilogue="acc + d0")],
    ),
    "blockscale": (
        "a8w8_blockscale_tuned_gemm.csv",
        "cu_num,M,N,K,kernelId,splitK,us\n304,24,256,384,3,1,9.5\n",
        [BLOCK_SCALED],
    ),
    "ckprofiler": ("ck.sh", "ckProfiler gemm_universal 2 1 0 1 0 1 24 96 64 -1 -1 -1 1\n", [PLAIN]),
    "iree": (
        "iree_gemm.csv",
        "index,tag,name,vmfb_hash,M,N,K,dtype,tA,tB,mean_microseconds,ok\n"
        "0,mlp,gemm_24_96_64_bf16_f32_tB,ab12,24,96,64,bf16,N,T,7.5,True\n",
        [PLAIN],
    ),
}

LINES = {
    "GemmTunableOp_Half_NT,nt_96_24_64_ld_104_32_98": eg.Problem(
        24, 96, 64, a=Operand("f16", "C", 32), b=Operand("f16", "R", 104), e=Operand("f16", "R", 98)
    ),
    "GemmStridedBatchedTunableOp_tf32_NN,nn_96_24_64_B_5_ld_96_64_96": eg.Problem(
        24, 96, 64, a="f32", b="f32", batch=5
    ),
    f"GemmTunableOp_BFloat16_TN,tn_96_24_64_ld_64_64_96,BLAS_PARAMS: {PROFILE}": PLAIN,
    "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e5m2fnuz_BFloat16_TN,"
    "tn_96_24_64_ld_64_64_96_rw_1_bias_Half": eg.Problem(
        24, 96, 64, a="f8e5m2fnuz", b=Operand("f8e4m3fnuz", "C"), ds=[ROWS, COLUMNS, bias("f16")],
        epilogue="acc * d0 * d1 + d2",
    ),
    "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Float8_e4m3fn_TN,"
    "tn_96_24_64_ld_64_64_96_rw_0_bias_None": linear(
        24, 96, 64, "f8e4m3fn", ds=[SCALAR] * 2, e="f8e4m3fn", epilogue="acc * d0 * d1"
    ),
    f"{LT} --bias_vector --bias_source d --activation_type gelu": linear(
        24, 96, 64, "bf16", ds=[bias("f32")], epilogue="gelu_tanh(acc + d0)"
    ),
    f"{LT} --alpha -2.5 --beta 1 --c_type f32_r --ldc 128 --activation_type swish": linear(
        24, 96, 64, "bf16", ds=[Operand("f32", stride=128)], epilogue="silu(-2.5 * acc + d0)"
    ),
    f"{LT} --a_type f8_r --b_type bf8_r --scaleA 2 --scaleB 1": eg.Problem(
        24, 96, 64, a="bf8", b=Operand("fp8", "C"), ds=[SCALAR, COLUMNS], epilogue="acc * d0 * d1"
    ),
    f"{LT} --scaleA --scaleB v --scaleD --activation_type clamp": linear(
        24, 96, 64, "bf16", ds=[ROWS, SCALAR, SCALAR], epilogue="maximum(acc * d0 * d1, 0) * d2"
    ),
    f"{LT} --use_e --aux_type f32_r --activation_type relu": linear(
        24, 96, 64, "bf16", e=["bf16", "f32"], epilogue="relu(acc), acc"
    ),
    f"{LT} --batch_count 3 --stride_b 2048 --stride_d 2304 --bias_vector": eg.Problem(
        24, 96, 64, a=Operand("bf16", batch_stride=2048), b=Operand("bf16", "C", shared=True),
        ds=[bias("f32", shared=True)], epilogue="acc + d0", batch=3,
    ),
    "./rocblas-bench -f gemm_strided_batched -r h --transposeA N --transposeB T -m 80 -n 200 -k 48 "
    "--batch 6": eg.Problem(200, 80, 48, a=Operand("f16", "C"), b="f16", batch=6),
    "rocblas-bench -f gemm_strided_batched -r s -m 8 -n 5 -k 4 --ldc 24 --stride_c 8 "
    "--batch_count 3": eg.Problem(
        5, 8, 4, a="f32", b="f32", e=Operand("f32", stride=24, batch_stride=8), batch=3
    ),
    "rocblas-bench -f gemm_batched_ex --transposeA C -m 8 -n 5 -k 4 --a_type i8_r --b_type i8_r "
    "--c_type i32_r --d_type i32_r --beta 2 --batch_count 3 --stride_a 0": linear(
        5, 8, 4, "i8", ds=["i32"], epilogue="acc + 2 * d0", batch=3
    ),
    '"${bench}" -f gemm -r f64_r \\\n  -m 8 -n 5 \\\n  -k=4 2>&1 >> out-m.txt # -k 9': eg.Problem(
        5, 8, 4, a="f64", b="f64"
    ),
    "{ \"rocblas_function\": 'rocblas_sgemm_batched', transA: 'N', \"transB\": \"T\", 'N': 5, "
    "M: 8, K: 4, batch_count: 2 }": eg.Problem(5, 8, 4, a=Operand("f32", "C"), b="f32", batch=2),
    "- { M: 96, N: 24, K: 64, transA: T, a_type: bf16_r, rocblas_function: gemm_ex }": PLAIN,
    "./bin/ckProfiler gemm 3 2 0 1 0 1 24 96 64 32 -1 100": eg.Problem(
        24, 96, 64, a=Operand("i8", "C", 32), b="i8", e=Operand("i8", stride=100)
    ),
    "$PROFILER gemm_universal 7 1 0 1 0 1 24 96 64 -1 -1 -1 4 1 10 0": linear(24, 96, 64, "fp8"),
    "M,N,K,q_dtype_w\n24, 96, 64,torch.int8": linear(
        24, 96, 64, "i8", ds=[ROWS, COLUMNS], e="bf16", epilogue="acc * d0 * d1"
    ),
    "cu_num,B,M,N,K,kernelId,splitK,us,kernelName\n304,4,24,96,64,7,2,9.5,a8w8_batched_64": linear(
        24, 96, 64, "i8", ds=[ROWS, COLUMNS], e="bf16", epilogue="acc * d0 * d1", batch=4
    ),
    f"{LT} --a_type f4_r --b_type f8_r --scaleA 3 --scaleB 3": eg.Problem(
        24, 96, 64, a=Operand("fp8", block=(1, 32), scale_dtype="e8m0"),
        b=Operand("f4e2m1", "C", block=(32, 1)), e="bf16",
    ),
    "gfx,cu_num,M,N,K,kernelId,splitK,us\ngfx942,304,24,256,384,3,1,9.5": BLOCK_SCALED,
    "tag,vmfb_hash,M,N,K,dtype,tA,tB\nx,1f,24,96,64,f8E4M3FNUZ,T,N": eg.Problem(
        24, 96, 64, a=Operand("f8e4m3fnuz", "C"), b="f8e4m3fnuz"
    ),
}  # fmt: skip
