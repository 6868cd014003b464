//! What Holdfast does for Kubernetes beyond CSI.

mod registration;

pub use registration::{NotRegistered, Registration, default_endpoint};

pub mod pluginregistration {
    #![allow(clippy::all, clippy::restriction)]
    tonic::include_proto!("pluginregistration");
}
