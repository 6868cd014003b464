//! Counts and durations of calls.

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
        let metrics = Self {
            calls: Family::default(),
            durations: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 4.0, 9))
            }),
        };
        registry.register("csi_calls", "CSI calls that have ended", metrics.calls.clone());
        let durations = metrics.durations.clone();
        registry.register_with_unit(
            "csi_call_duration",
            "Time in CSI calls",
            Unit::Seconds,
            durations,
        );
        metrics
    }

    pub(crate) fn observe(&self, method: &str, code: Code, took: Duration) {
        let method = ("method", method.to_owned());
        self.calls.get_or_create(&[method.clone(), ("code", format!("{code:?}"))]).inc();
        self.durations.get_or_create(&[method]).observe(took.as_secs_f64());
    }
}
