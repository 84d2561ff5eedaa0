// SPDX-License-Identifier: GPL-2.0

//! The `ports` parameter: `DEVICE[:PORT]` or `infiniband`, separated by commas. Empty means all.

use kernel::prelude::*;

/// Stands for every port of that kind.
const INFINIBAND: &str = "infiniband";

#[derive(Clone, Copy)]
pub(crate) struct PortList<'a>(&'a str);

impl<'a> PortList<'a> {
    /// Returns the first malformed item, if there is one.
    pub(crate) fn parse(text: &'a str) -> Result<Self, &'a str> {
        let this = Self(text);
        this.items()
            .find(|item| Self::split(item).is_none())
            .map_or(Ok(this), Err)
    }

    fn items(self) -> impl Iterator<Item = &'a str> {
        self.0
            .split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
    }

    /// The slash is how `rdma link` writes it.
    fn split(item: &str) -> Option<(&str, Option<u32>)> {
        let (device, port) = match item.split_once([':', '/']) {
            Some((device, port)) => (
                device.trim(),
                Some(port.trim().parse().ok().filter(|&port| port > 0)?),
            ),
            None => (item, None),
        };
        (!device.is_empty() && !device.contains(char::is_whitespace)).then_some((device, port))
    }

    pub(crate) fn contains(self, device: &[u8], port: u32, is_infiniband: bool) -> bool {
        self.items().next().is_none()
            || self.items().filter_map(Self::split).any(|(name, number)| {
                let is_named = name.as_bytes().eq_ignore_ascii_case(device)
                    || (is_infiniband && name.eq_ignore_ascii_case(INFINIBAND));
                is_named && number.is_none_or(|n| n == port)
            })
    }
}
