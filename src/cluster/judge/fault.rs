//! What is wrong, where, and what to do about it.

use crate::cluster::verdict::{Grade, Part};

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub grade: Grade,
    pub part: Part,
    pub evidence: String,
    pub action: String,
    pub basis: Basis,
}

/// What a fault was concluded from, which decides what else it explains and what it may be a symptom of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// It can only be this NIC's.
    Own,
    /// Its loopback moved no data, so that no other test can.
    Unusable,
    /// Its payload arrived damaged.
    Damage,
    /// It shows towards the switch, so the switch could be its cause.
    Outward,
    /// It shows only while the host's other NICs are busy.
    Load,
}

/// A fault of a whole host, of a rail or of the fabric.
pub struct SharedFault {
    pub fault: Fault,
    pub host: Option<usize>,
    pub rail: Option<usize>,
    /// The NICs that take its grade.
    pub nics: Vec<usize>,
}

impl Fault {
    /// With the action that is usual for `part`.
    pub fn new(grade: Grade, part: Part, evidence: String) -> Self {
        let action = match part {
            Part::Cable => "Clean and reseat the cable at both ends; then replace it; then try another switch port.",
            Part::Slot => "Reseat the NIC and its riser, and check its PCIe link with `doctor`; then replace the NIC.",
            Part::GpuPath => "Check ACS, the IOMMU and the PCIe link of the GPU beside this NIC: run `doctor` as root.",
            Part::Port => "Check the cable's seat and kind, and that the switch port is on and set to the same speed.",
            Part::Host => "Compare its BIOS, memory, PCIe layout and network settings with a host that passes.",
            Part::Fabric => "Check the switches and their links: errors, missing uplinks, routing, congestion control.",
            Part::Undetermined => "Test it again together with hosts that are known to be good.",
        };
        Self { grade, part, evidence, action: action.into(), basis: Basis::Own }
    }

    pub fn untested(part: Part, reason: String) -> Self {
        Self::new(Grade::Untested, part, reason).action("Remove the cause, then run `accept --retest` on this result.")
    }

    pub fn action(self, action: impl Into<String>) -> Self {
        Self { action: action.into(), ..self }
    }

    pub fn basis(self, basis: Basis) -> Self {
        Self { basis, ..self }
    }

    /// Damage to a payload is never hidden behind another failure.
    pub fn weight(&self) -> (Grade, bool) {
        (self.grade, self.basis == Basis::Damage)
    }
}

impl SharedFault {
    pub fn of_host(host: usize, nics: impl IntoIterator<Item = usize>, fault: Fault) -> Self {
        Self { fault, host: Some(host), rail: None, nics: nics.into_iter().collect() }
    }

    /// Without a rail, it is the whole fabric's.
    pub fn of_rail(rail: Option<usize>, nics: Vec<usize>, fault: Fault) -> Self {
        Self { fault, host: None, rail, nics }
    }
}
