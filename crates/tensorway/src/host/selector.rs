//! Lists of names, globs, subnets and exclusions, which choose interfaces and RDMA devices.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use wildmatch::WildMatch;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    /// In lower case, and perhaps with `*` and `?`.
    Name(String),
    Subnet(IpNet),
}

impl Pattern {
    fn parse(text: &str) -> Result<Self, String> {
        match text.parse().or_else(|_| text.parse().map(|one: IpAddr| one.to_canonical().into())) {
            Ok(subnet) => Ok(Self::Subnet(subnet)),
            Err(_) if text.contains('/') => {
                Err(format!("'{text}' is not a subnet such as 10.1.0.0/16 or fd00::/64"))
            }
            Err(_) if text.is_empty() => Err("'^' must be followed by what it excludes".into()),
            Err(_) => Ok(Self::Name(text.to_lowercase())),
        }
    }

    fn matches(&self, names: &[&str], address: Option<IpAddr>) -> bool {
        match self {
            Self::Name(glob) => {
                names.iter().any(|name| WildMatch::new(glob).matches(&name.to_lowercase()))
            }
            Self::Subnet(subnet) => address.is_some_and(|it| subnet.contains(&it.to_canonical())),
        }
    }
}

/// Such as `ib*,10.1.0.0/16,^ib1`. With nothing but exclusions, it chooses all the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Selector {
    wanted: Vec<Pattern>,
    excluded: Vec<Pattern>,
}

impl Selector {
    /// Whether it was given at all.
    pub fn is_set(&self) -> bool {
        self.is_explicit() || !self.excluded.is_empty()
    }

    /// Whether it says what to use, and not just what to avoid.
    pub fn is_explicit(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// For a thing with these names and this address: the place of the first item that chooses
    /// it, or `None` if it is not chosen.
    pub fn rank(&self, names: &[&str], address: Option<IpAddr>) -> Option<usize> {
        let matches = |pattern: &Pattern| pattern.matches(names, address);
        match (self.excluded.iter().any(matches), self.is_explicit()) {
            (true, _) => None,
            (false, true) => self.wanted.iter().position(matches),
            (false, false) => Some(0),
        }
    }

    /// A wanted name that is not among `names`. Globs, subnets and exclusions may match nothing,
    /// so that one setting can serve unlike hosts.
    pub fn unknown(&self, names: &[&str]) -> Option<&str> {
        self.wanted.iter().find_map(|pattern| match pattern {
            Pattern::Name(name) if !name.contains(['*', '?']) && !pattern.matches(names, None) => {
                Some(name.as_str())
            }
            _ => None,
        })
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut selector, mut excludes) = (Self::default(), false);
        for item in super::items(text) {
            excludes |= item.starts_with(['^', '!']);
            // NCCL marks an exact name with `=`, and ours always are exact.
            let item = item.trim_start_matches(['^', '!', '=']);
            if !item.is_empty() {
                // NCCL would exclude it too, and to choose it instead would be the worst guess.
                if !excludes && !selector.excluded.is_empty() {
                    return Err(format!(
                        "'{item}' follows an exclusion; write '^{item}' to exclude it too, or \
                         put it first to choose it"
                    ));
                }
                let list = if excludes { &mut selector.excluded } else { &mut selector.wanted };
                list.push(Pattern::parse(item)?);
                excludes = false;
            }
        }
        if excludes { Pattern::parse("").map(|_| selector) } else { Ok(selector) }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wanted = self.wanted.iter().map(|pattern| ("", pattern));
        let items = wanted.chain(self.excluded.iter().map(|pattern| ("^", pattern)));
        let items = items.map(|(mark, pattern)| match pattern {
            Pattern::Name(name) => format!("{mark}{name}"),
            Pattern::Subnet(subnet) => format!("{mark}{subnet}"),
        });
        f.write_str(&items.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn chosen(text: &str) -> Vec<&'static str> {
        let selector: Selector = text.parse().unwrap();
        let all = [
            ("docker0", "172.17.0.1"),
            ("eth0", "10.0.0.4"),
            ("ib0", "10.1.0.4"),
            ("ibP1s0", "fd00:1::4"),
        ];
        let rank = |(name, address): (_, &str)| {
            Some((selector.rank(&[name], address.parse().ok())?, name))
        };
        let mut ranked: Vec<_> = all.into_iter().filter_map(rank).collect();
        ranked.sort();
        ranked.into_iter().map(|(_, name)| name).collect()
    }

    #[test]
    fn names_globs_subnets_and_exclusions_choose_in_the_order_given() {
        assert_eq!(chosen("ib0,eth0"), ["ib0", "eth0"]);
        assert_eq!(chosen("ib*"), ["ib0", "ibP1s0"]);
        assert_eq!(chosen("*?0,^*o*r?,^ib0"), ["eth0", "ibP1s0"]);
        assert_eq!(chosen("fd00:1::/64,10.1.0.0/16,172.17.0.1"), ["ibP1s0", "ib0", "docker0"]);
        assert_eq!(chosen("^docker0,^10.1.0.0/16"), ["eth0", "ibP1s0"]);
        assert_eq!(chosen("0.0.0.0/0"), ["docker0", "eth0", "ib0"]);
        assert_eq!(chosen("ib"), [""; 0]);
        assert_eq!(chosen("").len(), 4);
    }

    #[test]
    fn case_spaces_and_quotes_do_not_matter() {
        for text in
            [" \"IB0\" , 'ibp1s0',\r\n", "['ib0', 'ibP1s0']", "=ib0 ibP1s0", "^ eth0;!DOCKER0"]
        {
            assert_eq!(chosen(text), ["ib0", "ibP1s0"], "{text}");
        }
    }

    #[test]
    fn only_an_exact_wanted_name_must_exist() {
        let selector: Selector = "ib*,10.0.0.0/8,ETH0,ib7,^docker0".parse().unwrap();
        assert_eq!(selector.unknown(&["eth0"]), Some("ib7"));
        assert_eq!(selector.unknown(&["eth0", "ib7"]), None);
    }

    #[test]
    fn a_broken_subnet_a_lone_mark_or_an_unclear_exclusion_is_refused() {
        for bad in ["10.1.0.0/33", "10.1/16", "fd00::/129", "10.1.0.0/", "ib0,^", "^lo,docker0"] {
            assert!(bad.parse::<Selector>().is_err(), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn what_parses_prints_as_itself(text in "[a-cI0-2*?^=,./: '\u{e9}]{0,12}") {
            if let Ok(selector) = text.parse::<Selector>() {
                prop_assert_eq!(selector.to_string().parse(), Ok(selector));
            }
        }
    }
}
