// SPDX-License-Identifier: GPL-2.0

//! The table of destinations.

use kernel::prelude::*;
use rdma::Gid;

use crate::table::{Section, Table};

/// Several to each bucket.
const KEYS: u32 = 12_000;

fn key(number: u32) -> Gid {
    Gid::from_ipv4(number.into())
}

#[kunit_tests(ipoib_rs_table)]
mod tests {
    use super::*;

    #[test]
    fn entries_stay_until_removed() -> Result {
        let mut table = Table::new()?;
        for number in 0..KEYS {
            table.insert(key(number), number)?;
        }
        for number in (0..KEYS).step_by(3) {
            table.remove(&key(number));
        }
        for section in Section::all() {
            table.retain(&section, |_, number| *number % 3 != 1);
        }
        assert_eq!(table.len(), KEYS as usize / 3);
        for number in 0..KEYS {
            assert_eq!(
                table.get_mut(&key(number)).copied(),
                (number % 3 == 2).then_some(number)
            );
        }
        Ok(())
    }
}
