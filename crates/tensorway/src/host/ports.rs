//! The TCP ports that a process may listen on.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// Ports and ranges of them, such as `7000-7099,7200`. With none, the kernel picks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ports(Vec<RangeInclusive<u16>>);

impl Ports {
    /// Every port once, starting at one picked by `seed`, so that a host's processes do not all
    /// try the same ones first. Just 0 if the kernel is to pick.
    pub fn candidates(&self, seed: usize) -> Vec<u16> {
        let mut all: Vec<u16> = self.0.iter().cloned().flatten().collect();
        all.sort_unstable();
        all.dedup();
        match seed.checked_rem(all.len()) {
            Some(start) => all.rotate_left(start),
            None => all.push(0),
        }
        all
    }
}

impl FromStr for Ports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.replace(['–', ':'], "-");
        let text = text.split('-').map(str::trim).collect::<Vec<_>>().join("-");
        let range = |item: &str| {
            let (low, high) = item.split_once('-').unwrap_or((item, item));
            match (low.parse(), high.parse()) {
                (Ok(low @ 1..), Ok(high)) if low <= high => Ok(low..=high),
                _ => Err(format!(
                    "'{item}' is neither a port from 1 to 65535 nor a range such as 7000-7099"
                )),
            }
        };
        super::items(&text).map(range).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let range = |range: &RangeInclusive<u16>| match range.clone().into_inner() {
            (low, high) if low == high => low.to_string(),
            (low, high) => format!("{low}-{high}"),
        };
        if self.0.is_empty() {
            return f.write_str("any");
        }
        f.write_str(&self.0.iter().map(range).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_port_is_tried_once_wherever_the_start() {
        let ports: Ports = " '7000 - 7002', 7001 65535\n".parse().unwrap();
        assert_eq!(ports.to_string(), "7000-7002,7001,65535");
        assert_eq!(ports.candidates(6), [7002, 65535, 7000, 7001]);
        assert_eq!("".parse::<Ports>().unwrap().candidates(6), [0]);
    }

    #[test]
    fn what_is_not_a_port_is_named() {
        for bad in ["0", "65536", "9-8", "7000-", "-1", "http", "1-2-3"] {
            assert!(bad.parse::<Ports>().unwrap_err().contains(&format!("'{bad}'")), "{bad}");
        }
    }
}
