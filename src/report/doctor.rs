//! The result of `doctor`.

use base::failure::Status;
use base::text::printable;
use engine::doctor::Diagnosis;
use machine::checks::{Check, CheckId, Health};

use super::{Cell, Report, Sheet};

/// The subjects that are spelled out where many checks say the same.
const MOST_SUBJECTS: usize = 4;

impl Report for Diagnosis {
    const KIND: &'static str = "doctor";

    fn status(&self) -> Status {
        if self.checks.iter().any(|check| check.status == Health::Fail) { Status::Failed } else { Status::Passed }
    }

    /// The findings first, each in full; then what passed, what was left out, and what is unknown.
    fn text(&self) -> String {
        let of = |status| self.checks.iter().filter(move |check| check.status == status);
        let [fail, warn, unknown, ok] =
            [Health::Fail, Health::Warn, Health::Unknown, Health::Ok].map(|status| of(status).count());
        let findings = of(Health::Fail).chain(of(Health::Warn));
        let mut text: String = findings.map(|check| entry(check, &check.subject.to_string(), "fix")).collect();
        if text.is_empty() {
            text += "Nothing is wrong that could be checked.\n";
        }
        let mut passed: Vec<String> = of(Health::Ok).map(|check| check.id.to_string()).collect();
        passed.sort_unstable();
        let passed: Vec<String> =
            passed.chunk_by(PartialEq::eq).map(|ids| format!("{} ({})", printable(&ids[0]), ids.len())).collect();
        if !passed.is_empty() {
            text += &format!("\n{:<8}{}\n", Health::Ok, passed.join(", "));
        }
        for (check, subjects) in alike(of(Health::Ok).filter(|check| check.id == CheckId::Fabric)) {
            text += &format!("{:<8}{}: {}\n", "note", printable(&subjects), printable(&check.evidence));
        }
        if unknown > 0 {
            text += "\nThese could not be checked, which is no fault:\n";
        }
        text.extend(alike(of(Health::Unknown)).iter().map(|(check, subjects)| entry(check, subjects, "to know")));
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

fn entry(check: &Check, subjects: &str, label: &str) -> String {
    let [id, subjects, evidence, action] =
        [&check.id.to_string(), subjects, &check.evidence, &check.action].map(printable);
    format!("{:<8}{id} {subjects}: {evidence}\n        {label}: {action}\n", check.status)
}

/// One of each set of checks that say the same, with the subjects of all.
fn alike<'c>(checks: impl Iterator<Item = &'c Check>) -> Vec<(&'c Check, String)> {
    let mut checks: Vec<&Check> = checks.collect();
    checks.sort_by_key(|check| (check.id.to_string(), &check.evidence));
    let of_set = |set: &[&'c Check]| {
        let named: Vec<String> = set.iter().take(MOST_SUBJECTS).map(|check| check.subject.to_string()).collect();
        let more =
            if set.len() > named.len() { format!(" and {} more", set.len() - named.len()) } else { String::new() };
        (set[0], named.join(", ") + &more)
    };
    checks.chunk_by(|a, b| (&a.id, &a.evidence) == (&b.id, &b.evidence)).map(of_set).collect()
}
