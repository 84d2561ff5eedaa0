// SPDX-License-Identifier: GPL-2.0

//! Sizes, times and lists, as people type them.

use std::{str::FromStr, time::Duration};

use anyhow::{Context, Result, ensure};
use lnd_proto::{Nid, control::Nids, wire::MAX_PAYLOAD};

/// The nodes of a striped transfer, with commas between.
#[derive(Clone)]
pub struct NidList(pub Vec<Nid>);

impl FromStr for NidList {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let nids: Vec<Nid> = text.split(',').map(str::parse).collect::<Result<_, _>>()?;
        ensure!(
            nids.len() <= Nids::MAX,
            "there can be at most {}",
            Nids::MAX
        );
        Ok(Self(nids))
    }
}

/// The size of one transfer, such as `100`, `4k` or `1 MiB`.
pub fn size(text: &str) -> Result<u32> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.trim_end_matches(|it: char| it.is_ascii_alphabetic());
    let unit = match &text[digits.len()..] {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        _ => None,
    };
    let (count, unit) = Option::zip(digits.trim().parse::<u64>().ok(), unit)
        .context("a size is a whole number of bytes, k or M, as in 4k")?;
    let bytes = count.saturating_mul(unit);
    ensure!(bytes <= MAX_PAYLOAD.into(), lnd_proto::Error::TOO_LONG);
    Ok(bytes as u32)
}

/// A time such as `2`, `0.5s` or `200ms`.
pub fn time(text: &str) -> Result<Duration> {
    const YEAR: f64 = 365.0 * 86400.0;
    let text = text.trim().to_ascii_lowercase();
    let (count, unit) = match text.strip_suffix("ms") {
        Some(count) => (count, 1e-3),
        None => (text.strip_suffix('s').unwrap_or(&text), 1.0),
    };
    let seconds = count.trim().parse::<f64>().ok().map(|it| it * unit);
    let seconds = seconds.filter(|&it| it > 0.0 && it <= YEAR);
    seconds
        .map(Duration::from_secs_f64)
        .context("a time is a positive number of seconds, as in 2, 0.5 or 200ms, up to a year")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, bytes) in [("0", 0), ("4k", 4096), (" 4 KiB\n", 4096), ("1M", 1 << 20)] {
            assert_eq!(size(text).unwrap(), bytes);
        }
        for text in [
            "",
            "k",
            "-1",
            "1.5k",
            "4x",
            "1048577",
            "99999999999999999g",
            "é",
        ] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times() {
        for (text, millis) in [("2", 2000), ("0.5s", 500), (" 250 MS", 250)] {
            assert_eq!(time(text).unwrap().as_millis(), millis);
        }
        for text in ["", "0", "-1", "nan", "inf", "1e30", "2h"] {
            assert!(time(text).is_err(), "{text}");
        }
    }
}
