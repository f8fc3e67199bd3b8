//! Starts Cambricon's driver, and asks it about each card.

use std::ffi::c_int;
use std::path::Path;

use super::POOLS;
use super::api::*;
use crate::vendor::library::{call, text_in};
use crate::vendor::{Details, advised, driver_api, system};
use crate::{Device, Error, ErrorKind, Result};

const VISIBILITY: &[&str] = &["CN_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES"];

/// The driver's handle for each card. There is at least one.
pub fn start(api: &Api) -> Result<Vec<u64>> {
    // SAFETY: zero is the only valid flag.
    let status = unsafe { (api.cnInit)(0) };
    let unavailable = |error: Error| advised(ErrorKind::Unavailable, &error, &advice(status));
    api.check("cnInit", status).map_err(unavailable)?;
    let mut count = 0;
    // SAFETY: it stores one int.
    unsafe { call!(api, cnDeviceGetCount(&mut count)) }?;
    if count < 1 {
        return Err(unavailable(Error::new(ErrorKind::Unavailable, "the driver sees no card")));
    }
    let card = |ordinal| {
        let mut card = 0;
        // SAFETY: it stores one handle.
        unsafe { call!(api, cnDeviceGet(&mut card, ordinal)) }.map(|()| card)
    };
    (0..count).map(card).collect()
}

fn advice(status: u32) -> String {
    match status {
        CN_ERROR_SYSTEM_DRIVER_MISMATCH => "install the CNToolkit that matches the kernel driver".into(),
        CN_ERROR_COMPAT_NOT_SUPPORT_ON_SYSTEM => "name cards of one generation in MLU_VISIBLE_DEVICES".into(),
        _ => system::visibility_trouble(VISIBILITY)
            .or_else(|| system::node_trouble(Path::new("/dev/cambricon_ctl"), "cambricon-drv"))
            .unwrap_or_else(|| "see what cnmon says".into()),
    }
}

pub fn runtime_details(api: &Api) -> Details {
    let mut details = vec![("library", api.library.path.display().to_string())];
    for (name, function) in [("version", api.cnGetLibVersion), ("driver_version", api.cnGetDriverVersion)] {
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: it stores three ints.
        if function.is_some_and(|function| unsafe { function(&mut major, &mut minor, &mut patch) } == 0) {
            details.push((name, format!("{major}.{minor}.{patch}")));
        }
    }
    details.extend(system::settings(VISIBILITY).map(|set| ("environment", set)));
    details
}

pub fn describe(api: &Api, cards: &[u64], index: usize) -> Result<Device> {
    let card = cards[index];
    let (mut name, mut bus_id, mut bytes) = ([0; 256], [0; 32], 0);
    // SAFETY: each call is told the room that it has, or stores one size.
    let (has_bus_id, has_bytes) = unsafe {
        call!(api, cnDeviceGetName(name.as_mut_ptr(), name.len() as u32, card))?;
        let bus_id = call!(api, optional cnDeviceGetPCIBusId(bus_id.as_mut_ptr(), bus_id.len() as c_int, card));
        (bus_id.is_ok(), call!(api, optional cnDeviceTotalMem(&mut bytes, card)).is_ok())
    };
    let reaches = |to: usize| {
        let mut able = 0;
        // SAFETY: it stores one int.
        unsafe { call!(api, optional cnDeviceCanPeerAble(&mut able, card, cards[to])) }.is_ok() && able != 0
    };
    let pools = if api.cnMallocPeerAble.is_some() { &POOLS[..] } else { &POOLS[..1] };
    Ok(Device {
        index,
        name: text_in(&name),
        pci: driver_api::pci_address(&bus_id).filter(|_| has_bus_id),
        memory_bytes: has_bytes.then_some(bytes),
        pools: pools.iter().map(ToString::to_string).collect(),
        details: vec![("dmabuf", exports(api, card).to_string())],
        links: driver_api::links(index, cards.len(), reaches),
        rdma_obstacle: None,
    })
}

pub fn exports(api: &Api, card: u64) -> bool {
    let mut able = 0;
    // SAFETY: it stores one int.
    let known = unsafe { call!(api, cnDeviceGetAttribute(&mut able, ATTRIBUTE_DMA_BUF_SUPPORTED, card)) }.is_ok();
    known && able != 0 && api.cnMemGetHandleForAddressRange.is_some()
}
