// SPDX-License-Identifier: GPL-2.0

//! The groups that any of a port's interfaces has, which tells them from those of other users.

use kernel::{
    new_mutex,
    prelude::*,
    rbtree::RBTree,
    sync::{Arc, Mutex},
};
use rdma::Gid;

#[pin_data]
pub(crate) struct Ledger {
    #[pin]
    counts: Mutex<RBTree<Gid, usize>>,
}

impl Ledger {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self { counts <- new_mutex!(RBTree::new()) });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(super) fn contains(&self, group: &Gid) -> bool {
        self.counts.lock().get(group).is_some()
    }

    pub(super) fn enter(self: &Arc<Self>, group: Gid) -> Result<Entry> {
        let mut counts = self.counts.lock();
        match counts.get_mut(&group) {
            Some(count) => *count += 1,
            None => drop(counts.try_create_and_insert(group, 1, GFP_KERNEL)?),
        }
        Ok(Entry(self.clone(), group))
    }
}

/// One interface's interest in a group.
pub(super) struct Entry(Arc<Ledger>, Gid);

impl Drop for Entry {
    fn drop(&mut self) {
        let mut counts = self.0.counts.lock();
        match counts.get_mut(&self.1) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(counts.remove(&self.1)),
        }
    }
}
