//! JUnit XML: a test case for each NIC. What was not tested is an error, since a skipped case would pass a pipeline.
//! Only what the verdict lists as not checked is skipped.

use anyhow::Result;
use askama::Template;
use judge::verdict::{Acceptance, Finding, Grade, NotChecked};

use super::repairs::between_switches;
use super::summary::omission;

#[derive(Template)]
#[template(path = "junit.xml")]
struct Suite<'a> {
    cases: Vec<Case<'a>>,
    not_checked: &'a [NotChecked],
    failures: usize,
    errors: usize,
}

struct Case<'a> {
    class: &'a str,
    name: String,
    status: Grade,
    /// Its type and its message.
    trouble: Option<(&'a str, String)>,
}

pub fn write(result: &Acceptance) -> Result<String> {
    let trouble = |finding: &Finding| (finding.part.into(), format!("{}. {}", finding.evidence, finding.action));
    let of_nics = result.nics.iter().map(|nic| Case {
        class: &nic.host,
        name: nic.nic.clone(),
        status: nic.status,
        trouble: result.finding_of(nic).map(trouble),
    });
    let of_findings = result.findings_of_no_nic().map(|finding| Case {
        class: finding.host.as_deref().unwrap_or("fabric"),
        name: finding.nic.clone().or_else(|| between_switches(finding)).unwrap_or(finding.part.to_string()),
        status: finding.status,
        trouble: Some(trouble(finding)),
    });
    let early = result.evidence.error.as_ref().map(|error| Case {
        class: "run",
        name: "schedule".into(),
        status: Grade::Untested,
        trouble: Some(("incomplete", error.to_string())),
    });
    let cases: Vec<Case> = of_nics.chain(of_findings).chain(early).collect();
    let [failures, errors] =
        [Grade::Fail, Grade::Untested].map(|status| cases.iter().filter(|case| case.status == status).count());
    Ok(Suite { cases, not_checked: &result.not_checked, failures, errors }.render()?)
}
