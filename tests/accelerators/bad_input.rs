//! A machine or a request that cannot work gives its cause and the next step, and no figure.

use crate::models::*;
use crate::support::Lab;

/// Both a copy and an RDMA run stop with these words.
#[track_caller]
fn refused(lab: &Lab, arguments: &str, words: &[&str]) {
    stops(lab, &format!("loopback --test bw --qps 1 {arguments}"), words);
    stops(lab, &format!("copy {arguments}"), words);
}

#[track_caller]
fn stops(lab: &Lab, arguments: &str, words: &[&str]) {
    let ran = lab.run("", &format!("{arguments} --iters 1 --format json")).exits(3);
    let result = ran.json();
    let message = result["error"]["message"].as_str().unwrap();
    assert!(words.iter().all(|word| message.contains(word)), "{arguments}: {message}");
    assert_eq!(result["results"], serde_json::json!([]));
    ran.says(&format!("error: {message}"));
}

#[test]
fn no_library() {
    for kind in ["rocm", "mlu", "cuda"] {
        let (variable, arguments) =
            (format!("RDMA_GPU_BENCH_{}_LIBRARY", kind.to_uppercase()), format!("--mem {kind}"));
        refused(&Lab::new().with(&variable, "./absent.so"), &arguments, &["absent.so", "No such file", &variable]);
        refused(&Lab::new().with(&variable, "libm.so.6"), &arguments, &["lacks", "too old or the wrong", &variable]);
    }
}

#[test]
fn a_broken_library_is_not_passed_over_for_another() {
    let lab = rocm().with("RCCL_ROCR_PATH", ".");
    std::fs::write(lab.path("libhsa-runtime64.so"), "not a library").unwrap();
    refused(&lab, "--mem rocm", &["cannot load ./libhsa-runtime64.so", "too short"]);
}

#[test]
fn no_driver_or_no_permission() {
    refused(&rocm().with("KFD_MODEL_DENY", "2"), "--mem rocm", &["OUT_OF_RESOURCES", "/dev/kfd is missing", "amdgpu"]);
    refused(&hygon().with("KFD_MODEL_DENY", "2"), "--mem rocm", &["/dev/kfd is missing", "hycu"]);
    refused(&rocm().with("KFD_MODEL_DENY", "1"), "--mem rocm", &["no permission on /dev/kfd", "group"]);
    refused(&cuda().with("MODEL_CUDA_INIT", "34"), "--mem cuda", &["cuInit", "(34)", "stub"]);
    refused(&cuda().with("MODEL_CUDA_INIT", "803"), "--mem cuda", &["cuInit", "one driver version"]);
    refused(&mlu().with("MODEL_MLU_INIT", "100013"), "--mem mlu", &["cnInit", "one generation"]);
}

#[test]
fn no_card() {
    refused(&rocm().with("ROCR_VISIBLE_DEVICES", "7"), "--mem rocm", &["sees no GPU", "ROCR_VISIBLE_DEVICES=7"]);
    refused(&mlu().with("MODEL_MLU_CARDS", "0"), "--mem mlu", &["CN_ERROR_NO_DEVICE (100004: the model refuses)"]);
    let hidden = cuda().with("MODEL_CUDA_CARDS", "0").with("CUDA_VISIBLE_DEVICES", "9");
    refused(&hidden, "--mem cuda", &["CUDA_ERROR_NO_DEVICE", "CUDA_VISIBLE_DEVICES=9"]);
}

#[test]
fn no_such_index_address_or_pool() {
    for (lab, kind, pool) in [(rocm(), "rocm", "coarse"), (mlu(), "mlu", "peerable"), (cuda(), "cuda", "device")] {
        for card in ["2", "0000:ff:00.0"] {
            refused(&lab, &format!("--mem {kind}:{card}"), &[&format!("{kind}:{card}")]);
        }
        refused(&lab, &format!("--mem {kind} --pool deep"), &["no pool \"deep\"", pool]);
    }
}

#[test]
fn out_of_memory() {
    let lab = rocm().with("KFD_MODEL_VRAM_MIB", "64");
    refused(&lab, "--mem rocm --size 128M", &["hsa_amd_memory_pool_allocate", "HSA_STATUS_ERROR", "ask for less"]);
    for command in ["copy --size 9G", "loopback --test bw --size 1M --span 9G"] {
        stops(&mlu(), &format!("{command} --mem mlu"), &["cnMalloc answered CN_MEMORY_ERROR_OUT_OF_MEMORY", "less"]);
        stops(&cuda(), &format!("{command} --mem cuda"), &["cuMemAlloc_v2 answered CUDA_ERROR_OUT_OF_MEMORY", "less"]);
    }
}

#[test]
fn an_old_runtime() {
    let (mi300, striped) = (rocm().with("KFD_MODEL_GFX", "gfx942"), "copy --mem rocm:0 --size 1M --engines 2");
    if rocm_is_old() {
        refused(&mi300, "--mem rocm", &["sees no GPU", "newer than itself"]);
        refused(&rocm(), "--mem rocm --pool extended", &["no pool \"extended\"", "coarse or fine"]);
        rocm().run_without_nic(striped).exits(3).says("ROCm 5.6");
    } else {
        mi300.run_without_nic(&format!("{striped} --pool extended")).exits(0);
    }
    mlu().with("MODEL_OLD", "1").run_without_nic("copy --mem mlu").exits(3).says("lacks cnMallocHost; update");
}

#[test]
fn a_peer_that_lacks_the_kind_says_so_and_keeps_serving() {
    let lab = Lab::new().with("RDMA_GPU_BENCH_MLU_LIBRARY", "./absent.so");
    let server = lab.server("", "");
    let client = lab.with("RDMA_GPU_BENCH_MLU_LIBRARY", "").under("model-mlu");
    stops(&client, &server.client("--mem mlu"), &["absent.so", "RDMA_GPU_BENCH_MLU_LIBRARY"]);
    client.run("", &server.client("--mem mlu --peer-mem host --size 4K --iters 1")).exits(0);
}

#[test]
fn flags_that_would_have_the_cpu_read_a_card() {
    for flags in ["--inline 64", "--notify poll"] {
        cuda().run("", &format!("loopback --mem cuda --size 8 {flags}")).exits(2).says("device memory");
    }
}
