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

/// Reads `8GiB`, `8G` (both binary), `8 gb` (decimal) or a plain count of bytes.
pub fn parse_size(text: &str) -> Option<u64> {
    // Text from a word processor has no-break spaces, which the parser refuses.
    let (text, decimal) = (text.replace(char::is_whitespace, ""), parse_size::Config::new());
    let units = if text.ends_with(['b', 'B']) { decimal } else { decimal.with_binary() };
    units.parse_size(with_leading_zero(text)).ok()
}

/// Neither parser takes `.5`.
fn with_leading_zero(text: String) -> String {
    if text.starts_with('.') { format!("0{text}") } else { text }
}

/// Reads `30s`, `500 ms`, `5min`, `1h` or a plain count of seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    // In upper case, `M` would mean months.
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&with_leading_zero(text)).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["8GiB", "8G", " 8 gi ", "8\u{a0}GiB", "8192MiB", "8_589_934_592"] {
            assert_eq!(parse_size(text), Some(8 << 30), "{text}");
        }
        assert_eq!(parse_size(".5G"), Some(1 << 29));
        assert_eq!(parse_size("1.5 gb"), Some(1_500_000_000));
        for text in ["", "GiB", "-1", "8 parsecs", "1,5G", "nan", "1e30"] {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in ["30", "30s", "30.0 S", "0.5min", ".5M", "30000ms", "30 seconds", "3e1"] {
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
