//! Sizes and times as people read and type them.

use std::fmt;
use std::time::Duration;

/// Prints a count of bytes, such as `312 MiB`.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        let amount = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let digits = usize::from(amount < 100.0 && amount.fract() != 0.0);
        write!(f, "{amount:.digits$} {}", ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
    }
}

fn split_number(text: &str) -> Option<(f64, String)> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let amount = number.trim().parse().ok().filter(|&amount: &f64| amount >= 0.0)?;
    Some((amount, text[number.len()..].to_owned()))
}

/// Reads `8GiB`, `8G` (both binary), `8 gb` (decimal) or a plain count of bytes.
pub fn parse_size(text: &str) -> Option<u64> {
    let (amount, unit) = split_number(text)?;
    let scale = match unit.as_bytes() {
        [] | [b'b'] => 1.0,
        [prefix, rest @ ..] => {
            let power = b"kmgt".iter().position(|known| known == prefix)? as i32 + 1;
            match rest {
                b"" | b"i" | b"ib" => 1024f64.powi(power),
                b"b" => 1000f64.powi(power),
                _ => return None,
            }
        }
    };
    Some(amount * scale).filter(|&bytes| bytes < u64::MAX as f64).map(|bytes| bytes as u64)
}

/// Reads `30s`, `500 ms`, `5min`, `1h` or a plain count of seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let (amount, unit) = split_number(text)?;
    let scale = match unit.as_str() {
        "ms" => 1e-3,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(amount * scale).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["8GiB", "8G", " 8 gi ", "8192MiB", "8_589_934_592"] {
            assert_eq!(parse_size(text), Some(8 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5 gb"), Some(1_500_000_000));
        for text in ["", "GiB", "-1", "8 parsecs", "1,5G", "nan", "1e30"] {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in ["30", "30s", "30.0 S", "0.5min", "30000ms"] {
            assert_eq!(parse_duration(text), Some(Duration::from_secs(30)), "{text}");
        }
        assert_eq!(parse_duration("soon"), None);
    }

    #[test]
    fn sizes_print_in_the_nearest_unit() {
        let printed = [0, 1023, 1536, 312 << 20, 5 << 50].map(|bytes| Size(bytes).to_string());
        assert_eq!(printed, ["0 B", "1023 B", "1.5 KiB", "312 MiB", "5120 TiB"]);
    }
}
