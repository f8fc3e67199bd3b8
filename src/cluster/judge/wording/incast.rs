//! The sentences on a receiver that collapses under an incast.

use super::rises;
use crate::cluster::judge::rules::incast::Collapse;
use crate::plan::units::show_number;

pub fn evidence(collapse: &Collapse, is_infiniband: bool) -> String {
    let Collapse { senders, gbps, single_gbps, losses, pauses, marks, .. } = collapse;
    let cause = match [losses, pauses, marks].map(|counters| !counters.is_empty()) {
        [false, false, false] => "no counter tells of losses, pauses or marks".into(),
        [true, ..] if is_infiniband => format!("packets were lost ({}), which credits should prevent", rises(losses)),
        _ if is_infiniband => format!(
            "no packet was lost, and its senders were held back ({})",
            rises(&pauses.clone().into_iter().chain(marks.clone()).collect())
        ),
        [true, false, _] => {
            format!("packets were lost ({}) and no pause was counted, so PFC is the likelier cause", rises(losses))
        }
        [true, true, _] => format!(
            "packets were lost ({}) in spite of pauses ({}), so PFC is the likelier cause: its priority or its headroom",
            rises(losses),
            rises(pauses)
        ),
        [false, true, false] => {
            format!("there were pauses ({}) and no marks, so ECN is the likelier cause", rises(pauses))
        }
        [false, _, true] => format!(
            "nothing was lost and marks held its senders back ({}), so ECN is the likelier cause: it marks too early",
            rises(marks)
        ),
    };
    let way = if collapse.is_on_one_switch {
        ""
    } else {
        "; its senders may be under other switches, so a link on their way may be the place"
    };
    format!(
        "it gets {} Gb/s from {senders} senders together, and {} from one; {cause}{way}",
        show_number(*gbps),
        show_number(*single_gbps)
    )
}

pub fn action(is_infiniband: bool) -> &'static str {
    match is_infiniband {
        true => {
            "Check congestion control, the service level and the buffers of its switch port; `traffic incast` shows it."
        }
        false => {
            "Check PFC, ECN and the traffic class on its switch port and on the NICs, and test with that --tclass; `traffic incast` shows it."
        }
    }
}
