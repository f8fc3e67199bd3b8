//! Every number that the judge compares with, and why it is what it is. Users' own limits are in `ClusterLimits`.

/// Repeated measurements of a sound link scatter by a few percent, so a figure this much better is not so by noise.
pub const CLEARLY_BETTER: f64 = 1.1;
/// Latency scatters more than bandwidth, and one more switch hop adds about a fifth.
pub const CLEARLY_LATER: f64 = 1.25;

/// Above this share of its rail's median a NIC is like the rest, and a limit that it misses is not its own fault.
pub const LIKE_ITS_RAIL: f64 = 0.95;
/// The same on a rail that misses its limit, where figures scatter more.
pub const LIKE_ITS_SLOW_RAIL: f64 = 0.75;
/// A rail's best rate is this quantile of its NICs' best. It ignores a lucky few, and holds while a quarter are sound.
pub const BEST_OF_A_RAIL: f64 = 0.75;
/// Figures within three standard deviations of noise of the rail's best count towards its median.
pub const NEAR_THE_BEST: f64 = 0.93;

/// Flows collide now and then on any fabric. Once this share of a rail's flows fall short, it is congestion.
pub const CONGESTED_SHARE: f64 = 0.1;
/// Past this share, congestion costs every job, and fails instead of warning.
pub const BADLY_CONGESTED_SHARE: f64 = 0.5;
/// In a fabric of several tiers at least this share of the paths are long. Rarer ones are a fault.
pub const LONG_PATHS_SHARE: f64 = 0.1;
/// A further tier adds four switches and their cables to a read's round trip, which is a few microseconds. No path of
/// one site is longer than the shortest by more than this many.
pub const LONGEST_DETOUR_US: f64 = 20.0;
/// AWS does not say how far apart two instances are. Its NCCL plugin allows for 35 to 75 µs, where a short path takes
/// 10 to 20 one way. So a sound round trip may be this many longer than the usual one.
pub const LONGEST_EFA_DETOUR_US: f64 = 110.0;
/// SRD resends as a matter of course. A flow stands out with this many times the share that is usual on its rail.
pub const RESENDS_OVER_THE_USUAL: f64 = 10.0;
/// On a small rail a tenth is one or two measurements, which chance can give.
pub const FEWEST_FOR_A_SHARE: usize = 4;
/// A NIC that is slow under load stands out only while less than this share of the other flows are slow too.
pub const OTHERS_SLOW_SHARE: f64 = 0.1;

/// With one partner, either end or the path may be at fault. Two have only the NIC in common.
pub const PARTNERS_TO_BLAME: usize = 2;
/// A link may count one error when it retrains. Errors in this many measurements are lasting.
pub const MEASUREMENTS_WITH_ERRORS: usize = 2;
/// PCIe allows one bad bit in 10^12, which at 512 Gb/s is one corrected error in two seconds. This is twenty times that.
pub const CORRECTED_ERRORS_A_SECOND: f64 = 10.0;
/// Sharing a path can halve an interval's rate, or quarter it. An interval under this share of the average is a stop.
pub const STALL_SHARE: f64 = 0.05;
/// If loopback fell by less than this share of what the wire fell by, the host is not what holds the wire back.
pub const LOOPBACK_SHARE_OF_A_DROP: f64 = 0.5;
/// One NIC without loopback is a bad slot. This many, with none that works, are a setting.
pub const NICS_WITHOUT_LOOPBACK: usize = 2;
/// Flows are together if they overlap for this share of their time. A shared link that halves them still shows then.
pub const OVERLAP_SHARE: f64 = 0.7;

/// So many neighbours on one rail do not fail by chance, and point at their switch.
pub const NICS_OF_A_SWITCH: usize = 4;
/// Nor do all the NICs of a host, or of a rail, that has this many.
pub const NICS_OF_A_WHOLE: usize = 3;

/// All the links on one side of a switch do not fail by chance, if it has this many.
pub const LINKS_OF_A_SWITCH: usize = 4;
/// So many links that all carry the same fraction of a NIC's rate were built so.
pub const LINKS_OF_A_DESIGN: usize = 4;
/// A link that retrains may count a few errors. A sound one counts none in the minutes of a run.
pub const ERRORS_OF_A_BAD_CABLE: u64 = 10;
/// On a rail of no more NICs, a suspect can meet each in a few minutes, and so finds one on its own switch.
pub const NICS_TO_MEET_ALL: usize = 33;

/// One measurement may fall by `--max-drop` through noise. Two do not, and nor does one by twice as much.
pub const MEASUREMENTS_OF_A_DROP: usize = 2;
/// A loopback that has fallen is tried this often, since a node is drained for it.
pub const TRIES_OF_A_DROP: usize = 3;
/// A sound loopback may well miss its port's rate. Half of it is what a link of half the width or speed leaves.
pub const LEAST_LOOPBACK_SHARE: f64 = 0.5;

/// More than half.
pub fn is_most(part: usize, whole: usize) -> bool {
    2 * part > whole
}

/// Half or more.
pub fn is_half(part: usize, whole: usize) -> bool {
    2 * part >= whole
}

pub fn reaches_share(part: usize, whole: usize, share: f64) -> bool {
    part as f64 >= share * whole as f64
}
