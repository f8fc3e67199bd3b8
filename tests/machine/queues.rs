//! The `verbs` crate's own promises, on a model of mlx5.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use backends::{Kind, Request};
use plan::QpType;
use verbs::{
    Access, AckTimeout, Connection, Device, Inline, MemoryRegion, Opcode, Poller, Posting, ProtectionDomain, QpAttrs,
    QpConfig, ReceiveQueue, SendQueue, WorkId,
};

use crate::support::{Lab, run};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The model is loaded as a process starts, so the current test runs `body` in a second process.
fn on_mlx5(body: impl FnOnce()) {
    if std::env::var_os("MODEL_UVERBS_DIR").is_some() {
        return body();
    }
    let (lab, program) = (Lab::new(), std::env::current_exe().unwrap());
    let arguments = format!("--exact {}", std::thread::current().name().unwrap());
    run(&mut lab.program(Some("provider=mlx5"), program.to_str().unwrap(), &arguments)).exits(0).says("1 passed");
}

/// One queue pair that is connected to itself.
fn loopback(posting: Posting) -> Arc<Connection> {
    let device = Device::open(&Device::names().unwrap()[0]).unwrap();
    let port = device.ports().unwrap().remove(0);
    let domain = ProtectionDomain::new(device, false).unwrap();
    let region = || {
        let buffer = backends::open(Kind::Host).unwrap().allocate(&Request::new(0, 4096)).unwrap().into();
        MemoryRegion::new(&domain, &buffer, None, 4096, Access::default()).unwrap()
    };
    let config = QpConfig {
        qp_type: QpType::Rc,
        opcode: Opcode::Write,
        notifies: true,
        posting,
        events: false,
        service_level: 0,
        qps: 1,
        threads: 1,
        depth: 4,
        receive_depth: 4,
        shares_receives: false,
        is_out_of_order: false,
        uses_credits: false,
        receives_payload: false,
        inline: Inline::Exactly(0),
    };
    let mut connection = Connection::new(&domain, config, region(), Some(region())).unwrap();
    let address = port.addresses.last().unwrap();
    let attrs = QpAttrs {
        port: port.number,
        pkey_index: 0,
        remote_lid: port.lid,
        global: Some((address.index, address.gid)),
        mtu: port.mtu,
        traffic_class: None,
        service_level: 0,
        flow_labels: Vec::new(),
        ack_timeout: AckTimeout::at_least(std::time::Duration::from_secs(1)),
        reads_initiated: 1,
        reads_served: 1,
        qkey: 0,
    };
    connection.connect(&attrs, &connection.ids()).unwrap();
    Arc::new(connection)
}

/// Whether safe code gets the send queue, the receive queue and the poller.
fn taken(connection: &Arc<Connection>) -> [bool; 3] {
    [
        SendQueue::new(connection, 0).is_ok(),
        ReceiveQueue::new(connection, 0, WorkId::of_receive(0), 1, 1).is_ok(),
        Poller::new(connection, 0).is_ok(),
    ]
}

#[test]
fn each_queue_is_handed_out_once_and_safe_code_cannot_post_directly() {
    on_mlx5(|| {
        let connection = loopback(Posting::Chained);
        assert_eq!([taken(&connection), taken(&connection)], [[true; 3], [false; 3]]);
        assert_eq!(taken(&loopback(Posting::Direct)), [false, false, true]);
    });
}

#[test]
fn a_notice_and_a_flush_complete_without_an_allocation() {
    on_mlx5(|| {
        for posting in [Posting::Chained, Posting::Built, Posting::Direct] {
            let connection = loopback(posting);
            // SAFETY: two requests and one receive are posted, to queues with room for four.
            let (mut sends, mut receives) = unsafe {
                let receives = ReceiveQueue::new_unchecked(&connection, 0, WorkId::of_receive(0), 1, 1);
                (SendQueue::new_unchecked(&connection, 0).unwrap(), receives.unwrap())
            };
            let mut poller = Poller::new(&connection, 0).unwrap();
            receives.post(|| 0).unwrap();
            let (remote, id) = (connection.payload.remote.locate(0), WorkId::of_requests(0, 1));
            let before = ALLOCATIONS.get();
            sends.notify(remote, id).and_then(|()| sends.read_to_scratch(remote, id)).unwrap();
            assert_eq!(ALLOCATIONS.get(), before, "{posting:?}");
            let mut faults = Vec::new();
            crate::support::eventually("three completions", || {
                faults.extend(poller.poll().unwrap().iter().map(|completion| completion.fault()));
                (faults.len() >= 3).then_some(())
            });
            assert_eq!(faults, [None; 3], "{posting:?}");
        }
    });
}
