//! Starts NVIDIA's driver, and asks it about each GPU.

use std::ffi::c_int;
use std::path::Path;

use super::api::*;
use crate::vendor::library::{call, text_in};
use crate::vendor::{Details, advised, driver_api, system};
use crate::{Device, Error, ErrorKind, Result};

/// The driver's handle for each GPU. There is at least one.
pub fn start(api: &Api) -> Result<Vec<c_int>> {
    // SAFETY: zero is the only valid flag.
    let status = unsafe { (api.cuInit)(0) };
    let unavailable = |error: Error| advised(ErrorKind::Unavailable, &error, &advice(status));
    api.check("cuInit", status).map_err(unavailable)?;
    let mut count = 0;
    // SAFETY: it stores one int.
    unsafe { call!(api, cuDeviceGetCount(&mut count)) }?;
    if count < 1 {
        return Err(unavailable(Error::new(ErrorKind::Unavailable, "the driver sees no GPU")));
    }
    let card = |ordinal| {
        let mut card = 0;
        // SAFETY: it stores one handle.
        unsafe { call!(api, cuDeviceGet(&mut card, ordinal)) }.map(|()| card)
    };
    (0..count).map(card).collect()
}

fn advice(status: u32) -> String {
    match status {
        CUDA_ERROR_STUB_LIBRARY => "this is the toolkit's stub: take its folder off LD_LIBRARY_PATH".into(),
        CUDA_ERROR_SYSTEM_NOT_READY => "on a machine with NVSwitch, start nvidia-fabricmanager".into(),
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => "install the library and the kernel module of one driver version".into(),
        _ => system::visibility_trouble(&["CUDA_VISIBLE_DEVICES"])
            .or_else(|| system::node_trouble(Path::new("/dev/nvidiactl"), "nvidia"))
            .unwrap_or_else(|| "see what nvidia-smi says".into()),
    }
}

pub fn runtime_details(api: &Api) -> Details {
    let mut details = vec![("library", api.library.path.display().to_string())];
    let mut version = 0;
    // SAFETY: it stores one int.
    if unsafe { call!(api, cuDriverGetVersion(&mut version)) }.is_ok() {
        details.push(("version", format!("{}.{}", version / 1000, version % 1000 / 10)));
    }
    details.extend(system::settings(&["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"]).map(|set| ("environment", set)));
    details
}

pub fn describe(api: &Api, cards: &[c_int], index: usize) -> Result<Device> {
    let card = cards[index];
    let (mut name, mut bus_id, mut bytes) = ([0; 256], [0; 32], 0);
    // SAFETY: each call is told the room that it has, or stores one size.
    let (has_bus_id, has_bytes) = unsafe {
        call!(api, cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int, card))?;
        let bus_id = call!(api, cuDeviceGetPCIBusId(bus_id.as_mut_ptr(), bus_id.len() as c_int, card));
        (bus_id.is_ok(), call!(api, cuDeviceTotalMem_v2(&mut bytes, card)).is_ok())
    };
    let reaches = |to: usize| {
        let mut able = 0;
        // SAFETY: it stores one int.
        unsafe { call!(api, cuDeviceCanAccessPeer(&mut able, card, cards[to])) }.is_ok() && able != 0
    };
    let obstacle = "the driver says that this GPU has no GPUDirect RDMA, which takes a data-centre or workstation card";
    Ok(Device {
        index,
        name: text_in(&name),
        pci: driver_api::pci_address(&bus_id).filter(|_| has_bus_id),
        memory_bytes: has_bytes.then_some(bytes as u64),
        pools: vec!["device".into()],
        details: card_details(api, card),
        links: driver_api::links(index, cards.len(), reaches),
        rdma_obstacle: (api.attribute(card, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) == Some(0))
            .then(|| obstacle.into()),
    })
}

fn card_details(api: &Api, card: c_int) -> Details {
    let number = |attribute| api.attribute(card, attribute).map(|value| value.to_string());
    let flag = |attribute| api.attribute(card, attribute).map(|value| (value != 0).to_string());
    let capability =
        number(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR).zip(number(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    let details = [
        ("compute_capability", capability.map(|(major, minor)| format!("{major}.{minor}"))),
        ("multiprocessors", number(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)),
        ("copy_engines", number(CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT)),
        ("shares_host_memory", flag(CU_DEVICE_ATTRIBUTE_INTEGRATED)),
        ("dmabuf", Some(exports(api, card).to_string())),
    ];
    details.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

pub fn exports(api: &Api, card: c_int) -> bool {
    api.cuMemGetHandleForAddressRange.is_some() && api.attribute(card, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == Some(1)
}
