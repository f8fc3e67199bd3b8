//! Calls of kubectl, and its refusals with their remedies.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use base::failure::failure;
use base::process::run_tool_on;
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Creating thousands of pods takes minutes.
const TIMEOUT: Duration = Duration::from_secs(900);
const REQUEST_TIMEOUT: &str = "--request-timeout=60s";

#[derive(Clone, Default)]
pub struct Kubectl {
    pub namespace: Option<String>,
}

#[derive(Deserialize)]
struct List<T> {
    items: Vec<T>,
}

impl Kubectl {
    fn scope(&self) -> Option<String> {
        self.namespace.as_ref().map(|name| format!("--namespace={name}"))
    }

    /// Its output, or all that it complained of.
    pub fn run(&self, words: &[&str], input: String) -> Result<String, String> {
        let scope = self.scope();
        let words = Vec::from_iter(words.iter().copied().chain(scope.as_deref()).chain([REQUEST_TIMEOUT]));
        let ran = run_tool_on(input, "kubectl", &words, TIMEOUT).map_err(|why| why.to_string())?;
        match ran.warnings.trim() {
            _ if ran.succeeded => Ok(ran.output),
            "" => Err(ran.complaint),
            said => Err(said.into()),
        }
    }

    pub fn list<T: DeserializeOwned>(&self, kind: &str, selector: &str) -> Result<Vec<T>, String> {
        let output = self.run(&["get", kind, "--output=json", &format!("--selector={selector}")], String::new())?;
        let list: List<T> =
            serde_json::from_str(&output).map_err(|error| format!("its {kind} cannot be read: {error}"))?;
        Ok(list.items)
    }

    pub fn exec(&self, pod: &str, words: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.args(["exec", "--stdin"]).args(self.scope()).args([pod, "--"]).args(words);
        command
    }
}

/// The last of what kubectl said, with the remedy where its words do not give one.
pub fn with_remedy(complaint: &str) -> String {
    let said = complaint.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default().trim();
    let remedy = if said.contains("violates PodSecurity") {
        "Pod Security refuses what RDMA needs, so label the namespace pod-security.kubernetes.io/enforce=privileged"
    } else if said.contains("is forbidden: User") {
        "RBAC refuses it, so have the rights of kubernetes-rbac.yaml granted, which comes with this program"
    } else {
        return said.into();
    };
    format!("{said}; {remedy}")
}

pub fn refusal(what: &str, complaint: &str) -> anyhow::Error {
    failure!(Connect, "kubectl cannot {what}: {}", with_remedy(complaint))
}

/// The names of the nodes that a label selector chooses.
pub fn select(selector: &str) -> Result<Vec<String>> {
    let words = ["get", "nodes", "--output=name", &format!("--selector={selector}")];
    let output = Kubectl::default().run(&words, String::new()).map_err(|why| refusal("list the nodes", &why))?;
    Ok(output.lines().filter_map(|line| Some(line.strip_prefix("node/")?.to_owned())).collect())
}
