//! What `tensorway doctor` shows: what this host has to move data with, and what is wrong with it.
//!
//! It asks the same code that transfers use, so it sees what they would.

mod gpu;
mod network;
mod rdma;
mod system;

use serde::Serialize;

use crate::{Config, config};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    /// Transfers will fail.
    Error,
    /// They will be slower than they might be.
    Warning,
}

#[derive(Serialize)]
struct Problem {
    severity: Severity,
    what: String,
    remedy: String,
}

#[derive(Default)]
struct Problems(Vec<Problem>);

impl Problems {
    fn add(&mut self, severity: Severity, what: impl Into<String>, remedy: impl Into<String>) {
        self.0.push(Problem { severity, what: what.into(), remedy: remedy.into() });
    }

    fn warn(&mut self, what: impl Into<String>, remedy: impl Into<String>) {
        self.add(Severity::Warning, what, remedy);
    }

    /// For one of our own messages, which gives the remedy after its first semicolon.
    fn add_message(&mut self, severity: Severity, message: &str, otherwise: &str) {
        let (what, remedy) = message.split_once("; ").unwrap_or((message, otherwise));
        self.add(severity, what, remedy);
    }
}

#[derive(Serialize)]
struct Report {
    interfaces: Vec<network::InterfaceReport>,
    rdma: Vec<rdma::PortReport>,
    gpus: Vec<gpu::GpuReport>,
    limits: system::Limits,
    huge_pages: system::HugePages,
    problems: Vec<Problem>,
}

/// Looks at this host under the `TENSORWAY_*` variables. The shape of the result is not stable.
pub fn diagnose() -> impl Serialize + Send {
    let (mut config, mut problems) = (Config::default(), Problems::default());
    for (variable, name, text) in config::variables() {
        if let Err(error) = config.set(&name, &text) {
            let known = Config::NAMES.contains(&name.as_str());
            let severity = if known { Severity::Error } else { Severity::Warning };
            problems.add(
                severity,
                error.to_string(),
                format!("correct it, or run `unset {variable}`"),
            );
        }
    }
    let interfaces = network::examine(&config, &mut problems);
    let rdma = rdma::examine(&config, &mut problems);
    let nics = match rdma::in_use(&rdma) {
        places if places.is_empty() => {
            gpu::Nics { places: network::in_use(&interfaces), are_rdma: false }
        }
        places => gpu::Nics { places, are_rdma: true },
    };
    let gpus = gpu::examine(&config, &nics, &mut problems);
    let limits = system::limits(&config, &mut problems);
    let huge_pages = system::huge_pages(&mut problems);
    problems.0.sort_by_key(|problem| problem.severity);
    Report { interfaces, rdma, gpus, limits, huge_pages, problems: problems.0 }
}
