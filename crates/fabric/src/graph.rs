//! Switches, links and paths, as they are saved.

use std::fmt;
use std::net::IpAddr;

use base::words::words;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Switches and links are known by their indices.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Graph {
    pub switches: Vec<Switch>,
    pub links: Vec<Link>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Switch {
    /// The name that the switch reports. Traces give no name.
    pub name: Option<String>,
    /// Its GUID, or LLDP's chassis id.
    pub id: Option<String>,
    /// One of the addresses from which the switch answers traces.
    pub address: Option<IpAddr>,
    /// How many NICs are cabled to it, tested or not, where the source lists them all.
    pub host_ports: Option<usize>,
    /// This is a group of hosts in Slurm's topology, and may represent several switches.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_group: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Link {
    pub ends: [LinkEnd; 2],
    pub kind: LinkKind,
    /// The rate that the link trained at, if a switch reports it.
    pub gbps: Option<f64>,
    /// How many traces crossed it from its first end, and how many from its second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traces: Option<[u32; 2]>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct LinkEnd {
    pub switch: usize,
    /// The port's name or number, as the switch reports it.
    pub port: Option<String>,
    /// The port's front-panel name, if that differs from `port`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// The address of that port.
    pub address: Option<IpAddr>,
}

words! {
    LinkKind {
        Cable,
        /// One direction of a cable whose other direction could not be matched to it.
        HalfCable,
        /// All the cables between two switches, which traces cannot tell apart.
        Bundle,
        /// Where traces end without an answer. If the switch beyond is unknown, both ends are the last that answered.
        Silent,
    }
}

/// One direction of a link, encoded as twice the link's index, plus 1 if it runs from the second end to the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Crossing(u32);

/// The links between switches that a flow takes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "FabricPath")]
pub struct Path {
    /// The forward path, from the NIC that posts the requests.
    #[schemars(with = "Vec<Crossing>")]
    pub forth: Crossings,
    #[schemars(with = "Vec<Crossing>")]
    pub back: Crossings,
}

/// A path through three tiers fits inline, without an allocation. A large fabric has millions of paths.
pub type Crossings = smallvec::SmallVec<[Crossing; 4]>;

/// Which way along a path the payload goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Payload {
    Forth,
    Back,
    Both,
}

/// A port as it appears in findings. Null means unknown. At a NIC, only the address is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct End {
    pub switch: Option<String>,
    /// The port's name or number, as the switch reports it.
    pub port: Option<String>,
    /// The port's front-panel name, if that differs from `port`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// The address of that port, or of its switch if that answers from only one.
    pub address: Option<IpAddr>,
    /// The switch's GUID, its chassis id, or else one of its addresses.
    pub switch_id: Option<String>,
}

impl Crossing {
    /// The direction of `link` that starts at its end `from`, which is 0 or 1.
    pub fn new(link: usize, from: usize) -> Self {
        Self((2 * link + from) as u32)
    }

    pub fn both(link: usize) -> [Self; 2] {
        [0, 1].map(|from| Self::new(link, from))
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }

    pub fn link(self) -> usize {
        self.index() / 2
    }

    /// The index of the end that this direction starts at: 0 or 1.
    pub fn start(self) -> usize {
        self.index() % 2
    }

    pub fn reversed(self) -> Self {
        Self(self.0 ^ 1)
    }
}

impl Payload {
    /// The two ends of a flow, with the one that sends the payload first.
    pub fn order<T>(self, [from, to]: [T; 2]) -> [T; 2] {
        if self == Self::Back { [to, from] } else { [from, to] }
    }
}

impl Path {
    /// The crossings that carry payload. The others carry only requests and acknowledgements.
    pub fn loaded(&self, payload: Payload) -> impl Iterator<Item = Crossing> + Clone + '_ {
        let forth = if payload == Payload::Back { &[] } else { &self.forth[..] };
        let back = if payload == Payload::Forth { &[] } else { &self.back[..] };
        forth.iter().chain(back).copied()
    }

    pub fn round_trip(&self) -> impl Iterator<Item = Crossing> + Clone + '_ {
        self.loaded(Payload::Both)
    }
}

impl LinkKind {
    /// Whether the link is a single cable, so that one good flow over it shows that it is healthy.
    pub fn is_one_wire(self) -> bool {
        matches!(self, LinkKind::Cable | LinkKind::HalfCable)
    }
}

impl Graph {
    pub fn add_switch(&mut self, switch: Switch) -> usize {
        self.switches.push(switch);
        self.switches.len() - 1
    }

    pub fn add_link(&mut self, link: Link) -> usize {
        self.links.push(link);
        self.links.len() - 1
    }

    pub fn crossings(&self) -> impl Iterator<Item = Crossing> + use<> {
        (0..self.links.len()).flat_map(Crossing::both)
    }

    /// The directions in which flows can be known to cross a link.
    pub fn directions(&self, link: usize) -> impl Iterator<Item = Crossing> + use<> {
        let has_one = matches!(self.links[link].kind, LinkKind::HalfCable | LinkKind::Silent);
        Crossing::both(link).into_iter().take(if has_one { 1 } else { 2 })
    }

    pub fn kind(&self, crossing: Crossing) -> LinkKind {
        self.links[crossing.link()].kind
    }

    pub fn near(&self, crossing: Crossing) -> &LinkEnd {
        &self.links[crossing.link()].ends[crossing.start()]
    }

    pub fn far(&self, crossing: Crossing) -> &LinkEnd {
        self.near(crossing.reversed())
    }

    pub fn end(&self, LinkEnd { switch, port, label, address }: &LinkEnd) -> End {
        let Switch { name, id, address: any_address, .. } = &self.switches[*switch];
        let switch_id = id.clone().or(any_address.map(|address| address.to_string()));
        End { switch: name.clone(), port: port.clone(), label: label.clone(), address: *address, switch_id }
    }

    /// An `End` that identifies the switch as a whole, with no port.
    pub fn whole(&self, switch: usize) -> End {
        self.end(&LinkEnd::at(switch))
    }

    /// The near end first.
    pub fn ends(&self, crossing: Crossing) -> [End; 2] {
        let (near, far) = (self.near(crossing), self.far(crossing));
        let is_unknown = self.kind(crossing) == LinkKind::Silent && near.switch == far.switch;
        [self.end(near), if is_unknown { End::default() } else { self.end(far) }]
    }

    /// Both ends of a link, in the order in which it stores them.
    pub fn link_ends(&self, link: usize) -> [End; 2] {
        self.ends(Crossing::new(link, 0))
    }

    /// Whether all switch indices are in range. A graph loaded from a file may have invalid ones.
    pub fn is_whole(&self) -> bool {
        self.links.iter().flat_map(|link| &link.ends).all(|end| end.switch < self.switches.len())
    }

    pub fn holds(&self, path: &Path) -> bool {
        path.round_trip().all(|crossing| crossing.link() < self.links.len())
    }
}

impl LinkEnd {
    /// An end on `switch` whose port is unknown.
    pub fn at(switch: usize) -> Self {
        Self { switch, ..Self::default() }
    }
}

impl End {
    /// The names of its port, the one on the front panel first.
    pub fn port_names(&self) -> impl Iterator<Item = &String> + Clone {
        self.label.iter().chain(&self.port)
    }
    /// Whether `other`, from a later run, may be this port. Fields that are unknown in `self` are ignored.
    pub fn matches(&self, other: &End) -> bool {
        let is_same_switch = match (&self.switch, &other.switch) {
            (Some(own), Some(others)) if own == others => true,
            _ => self.switch_id.is_some() && self.switch_id == other.switch_id,
        };
        match (self.address, &self.port) {
            (Some(_), _) => self.address == other.address,
            (None, Some(_)) => is_same_switch && self.port == other.port,
            (None, None) => is_same_switch,
        }
    }
}

/// Whether `new`, from a later run, may be the link `old`.
pub fn is_same_link(old: &[End; 2], new: &[End; 2]) -> bool {
    old.iter().all(|end| *end == End::default() || new.iter().any(|other| end.matches(other)))
}

/// Formats a link. A NIC's end is omitted, since the finding already names the NIC.
pub fn show_link([near, far]: &[End; 2]) -> String {
    match (near.switch_id.as_ref().or(near.switch.as_ref()), *far == End::default()) {
        (None, _) => far.to_string(),
        (_, true) => format!("{near} to a switch that does not answer"),
        (_, false) => format!("{near} to {far}"),
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.switch, self.address, &self.switch_id) {
            (Some(name), ..) => f.write_str(name)?,
            (None, Some(address), _) => return write!(f, "{address}"),
            (None, None, Some(id)) => write!(f, "the switch that has {id}")?,
            (None, None, None) => f.write_str("an unknown switch")?,
        }
        match (&self.label, &self.port, self.address) {
            (Some(label), Some(port), _) => write!(f, " port {label} (number {port})"),
            (Some(port), None, _) | (None, Some(port), _) => write!(f, " port {port}"),
            (None, None, Some(address)) => write!(f, " at {address}"),
            (None, None, None) => Ok(()),
        }
    }
}
