//! The structs of libefa's calls, which `rdma_sys` lacks.

/// `efadv_device_attr`.
#[repr(C)]
#[derive(Default)]
pub struct DeviceAttr {
    pub comp_mask: u64,
    pub max_wr: [u32; 2],
    pub max_sge: [u16; 2],
    pub inline_buf_size: [u16; 2],
    pub device_caps: u32,
    pub max_rdma_size: u32,
}

/// `efadv_qp_init_attr`, as far as every version has it. The type 0 is SRD.
#[repr(C)]
#[derive(Default)]
pub struct QpInitAttr {
    pub comp_mask: u64,
    pub driver_qp_type: u32,
    pub flags: u16,
    pub sl: u8,
    pub reserved: u8,
}
