//! The result of `doctor`.

use super::{Cell, Report, Sheet};
use crate::checks::{Check, Health};
use crate::doctor::Diagnosis;
use crate::failure::Status;
use crate::text::printable;

/// The subjects that are spelled out where many checks say the same.
const MOST_SUBJECTS: usize = 4;

impl Report for Diagnosis {
    const KIND: &'static str = "doctor";

    fn status(&self) -> Status {
        if self.checks.iter().any(|check| check.status == Health::Fail) { Status::Failed } else { Status::Passed }
    }

    /// Findings first, each in full; then what is unknown, with its like; then the names of what passed.
    fn text(&self) -> String {
        let of = |status| self.checks.iter().filter(move |check| check.status == status);
        let entry = |check: &Check, subjects: &str, label: &str| {
            let [id, subjects, evidence, action] =
                [&check.id.to_string(), subjects, &check.evidence, &check.action].map(printable);
            format!("{:<8}{id} {subjects}: {evidence}\n        {label}: {action}\n", check.status)
        };
        let mut text: String = of(Health::Fail)
            .chain(of(Health::Warn))
            .map(|check| entry(check, &check.subject.to_string(), "fix"))
            .collect();
        let mut unknown: Vec<&Check> = of(Health::Unknown).collect();
        unknown.sort_by_key(|check| (check.id.to_string(), &check.evidence));
        for alike in unknown.chunk_by(|a, b| (&a.id, &a.evidence) == (&b.id, &b.evidence)) {
            let named: Vec<String> = alike.iter().take(MOST_SUBJECTS).map(|check| check.subject.to_string()).collect();
            let more = if alike.len() > named.len() {
                format!(" and {} more", alike.len() - named.len())
            } else {
                String::new()
            };
            text += &entry(alike[0], &(named.join(", ") + &more), "to know");
        }
        let mut passed: Vec<String> = of(Health::Ok).map(|check| check.id.to_string()).collect();
        passed.sort_unstable();
        let passed: Vec<String> =
            passed.chunk_by(PartialEq::eq).map(|ids| format!("{} ({})", printable(&ids[0]), ids.len())).collect();
        if !passed.is_empty() {
            text += &format!("{:<8}{}\n", Health::Ok, passed.join(", "));
        }
        let [fail, warn, unknown, ok] =
            [Health::Fail, Health::Warn, Health::Unknown, Health::Ok].map(|status| of(status).count());
        text + &format!("\nchecks: {fail} fail, {warn} warn, {unknown} unknown, {ok} ok\n")
    }

    fn sheet(&self) -> Sheet {
        let mut checks: Vec<&Check> = self.checks.iter().collect();
        checks.sort_by_key(|check| std::cmp::Reverse(check.status));
        let row = |check: &Check| {
            let Check { id, subject, status, evidence, action, .. } = check;
            vec![Cell::text(id), Cell::text(subject), Cell::text(status), Cell::text(evidence), Cell::text(action)]
        };
        Sheet::new(&["id", "subject", "status", "evidence", "action"], checks.into_iter().map(row))
    }
}
