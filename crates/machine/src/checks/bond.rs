//! Whether every member of a bond is up.

use super::Health::{Fail, Warn};
use super::{Check, CheckId, Scope, found, ok};

pub fn members(scope: &Scope) -> Vec<Check> {
    scope.of_ports(CheckId::Bond, |_, port| {
        let bond = port.bond.as_ref()?;
        let down: Vec<&str> = bond.members.iter().filter(|it| it.is_down).map(|it| it.name.as_str()).collect();
        let evidence = format!("{} has {} members, and {} is down", bond.name, bond.members.len(), down.join(" and "));
        let action = "check that member's cable and switch port";
        Some(match (down.is_empty(), bond.spreads) {
            (true, _) => ok(format!("all {} members of {} are up", bond.members.len(), bond.name)),
            (false, true) => found(Fail, evidence, action),
            (false, false) => found(Warn, format!("{evidence}, so it has no backup"), action),
        })
    })
}
