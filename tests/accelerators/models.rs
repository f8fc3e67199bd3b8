//! A lab for each vendor's runtime.

use crate::support::Lab;

/// Debian's ROCr, which has no dma-buf.
pub fn rocm() -> Lab {
    Lab::new().under("model-rocm").with("ROCM_PATH", "/usr")
}

pub fn newer_rocr() -> Lab {
    let prefix = std::env::var("RDMA_GPU_BENCH_TEST_ROCR").expect("RDMA_GPU_BENCH_TEST_ROCR names no conda prefix");
    Lab::new().under("model-rocm").with("ROCM_PATH", &prefix)
}

pub fn hygon() -> Lab {
    Lab::new().under("model-hygon")
}

pub fn mlu() -> Lab {
    Lab::new().under("model-mlu")
}

pub fn cuda() -> Lab {
    Lab::new().under("model-cuda")
}

/// The CPU crashes on device memory, as it always does with the MLU and CUDA stand-ins.
pub fn small_bar(lab: Lab) -> Lab {
    lab.with("KFD_MODEL_BAR", "small")
}
