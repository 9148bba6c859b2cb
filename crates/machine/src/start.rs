//! What a caller says about the VM that it wants.

use std::sync::Arc;

use aenv_guest_protocol::control::Identity;
use aenv_types::{Egress, Project, SandboxId};

use crate::link::Link;
use crate::setup::Grant;

/// Whom a VM is for, and what it is given.
#[derive(Clone)]
pub struct Start<'a> {
    pub purpose: Purpose<'a>,
    pub identity: Identity,
    pub uplink: Uplink<'a>,
}

#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Sandbox(&'a Grant),
    Build(&'a Project),
    /// To read a snapshot's files.
    Read(&'a Project),
    /// To fill a pool or a cache, or to make a base snapshot.
    Cache,
}

/// Where a VM's network comes from.
#[derive(Clone, Copy)]
pub enum Uplink<'a> {
    New(&'a Egress),
    /// The link of the VM that was captured, with its connections.
    Kept(&'a Arc<Link>),
}

impl<'a> Purpose<'a> {
    pub(crate) fn project(self) -> Option<&'a Project> {
        match self {
            Self::Sandbox(grant) => Some(&grant.project),
            Self::Build(project) | Self::Read(project) => Some(project),
            Self::Cache => None,
        }
    }

    pub(crate) fn sandbox(self) -> Option<&'a SandboxId> {
        if let Self::Sandbox(grant) = self { Some(&grant.sandbox) } else { None }
    }
}
