//! JUnit XML: a test case for each NIC. What was not tested is an error, since a skipped case would pass a pipeline.

use crate::cluster::verdict::{Acceptance, Finding, Grade};
use crate::report::html;

struct Case {
    status: Grade,
    element: String,
}

pub fn write(result: &Acceptance) -> String {
    let of_nics =
        result.nics.iter().map(|nic| case(&nic.host, &nic.nic, nic.status, result.finding_of(nic).map(cause)));
    let of_findings = result.findings_of_no_nic().map(|finding| {
        let (class, name) =
            (finding.host.as_deref().unwrap_or("fabric"), finding.nic.as_deref().unwrap_or(finding.part.name()));
        case(class, name, finding.status, Some(cause(finding)))
    });
    let early = result
        .evidence
        .error
        .iter()
        .map(|error| case("run", "schedule", Grade::Untested, Some(("incomplete", error.to_string()))));
    let cases: Vec<Case> = of_nics.chain(of_findings).chain(early).collect();
    let count = |status| cases.iter().filter(|case| case.status == status).count();
    let counts =
        format!("tests=\"{}\" failures=\"{}\" errors=\"{}\"", cases.len(), count(Grade::Fail), count(Grade::Untested));
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"rdma-gpu-bench\" {counts}>\n\
         <testsuite name=\"accept\" {counts}>\n{}</testsuite>\n</testsuites>\n",
        cases.iter().map(|case| case.element.as_str()).collect::<String>()
    )
}

fn cause(finding: &Finding) -> (&'static str, String) {
    (finding.part.name(), format!("{}. {}", finding.evidence, finding.action))
}

fn case(class: &str, name: &str, status: Grade, cause: Option<(&str, String)>) -> Case {
    let inside = cause.map_or(String::new(), |(part, message)| match (status, escape(&message)) {
        (Grade::Fail, message) => format!("<failure type=\"{part}\" message=\"{message}\"/>"),
        (Grade::Untested, message) => format!("<error type=\"{part}\" message=\"{message}\"/>"),
        (_, message) => format!("<system-out>warning, {part}: {message}</system-out>"),
    });
    let element = format!("<testcase classname=\"{}\" name=\"{}\">{inside}</testcase>\n", escape(class), escape(name));
    Case { status, element }
}

/// XML also forbids two characters that HTML allows.
fn escape(text: &str) -> String {
    html::escape(&text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}"))
}
