//! This module records the counts and durations of CSI calls.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};
use tonic::Code;

type Labels<const N: usize> = [(&'static str, String); N];

pub struct CallMetrics {
    calls: Family<Labels<2>, Counter>,
    durations: Family<Labels<1>, Histogram>,
}

impl CallMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let calls = Family::default();
        let durations: Family<_, _> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9)));
        registry.register("csi_calls", "CSI calls that have ended", calls.clone());
        let help = "Time in CSI calls";
        registry.register_with_unit("csi_call_duration", help, Unit::Seconds, durations.clone());
        Self { calls, durations }
    }

    pub(crate) fn observe(&self, method: &str, code: Code, elapsed: Duration) {
        let method = ("method", method.to_owned());
        self.calls.get_or_create(&[method.clone(), ("code", format!("{code:?}"))]).inc();
        self.durations.get_or_create(&[method]).observe(elapsed.as_secs_f64());
    }
}
