//! Parses a point in time as people write it: `18:00`, `2027-01-04 08:00` or `2027-01-04 08:00+08:00`.

use std::fmt;
use std::str::FromStr;

use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use super::values::serde_as_text;

/// A time as the user wrote it, which may still need a date or a time zone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HumanTime {
    /// A date and a time with an offset.
    Exact(Timestamp),
    /// A date and a time in the local time zone.
    Local(DateTime),
    /// The next time that the local clock shows this time of day.
    Next(Time),
}

serde_as_text!(HumanTime);

impl HumanTime {
    /// The instant that this time stands for, or `None` if it is out of range.
    pub fn resolve(self, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        match self {
            Self::Exact(time) => Some(time),
            Self::Local(time) => zone.to_timestamp(time).ok(),
            Self::Next(time) => {
                let today = now.to_zoned_datetime(zone.clone()).date().to_datetime(time);
                if let Ok(instant) = zone.to_timestamp(today)
                    && instant > now
                {
                    return Some(instant);
                }
                let tomorrow = today.checked_add(1.day()).ok()?;
                zone.to_timestamp(tomorrow).ok()
            }
        }
    }
}

impl FromStr for HumanTime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let typed = text.trim();
        // jiff needs two digits for the hour.
        let padded = if typed.find(':') == Some(1) { format!("0{typed}") } else { typed.to_owned() };
        if let Ok(instant) = padded.parse() {
            return Ok(Self::Exact(instant));
        }
        if let Ok(local) = padded.parse() {
            return Ok(Self::Local(local));
        }
        // jiff would also accept a bare hour, and would silently drop an offset.
        let is_time_of_day = padded.find(':') == Some(2) && !padded.contains(['+', '-']);
        if is_time_of_day && let Ok(time) = padded.parse() {
            return Ok(Self::Next(time));
        }
        Err(format!(
            "`{text}` is not a time; write it like \"18:00\", \"2027-01-04 08:00\" or \"2027-01-04 08:00+08:00\""
        ))
    }
}

impl fmt::Display for HumanTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(time) => time.fmt(f),
            Self::Local(time) => time.fmt(f),
            Self::Next(time) => time.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_local_unless_it_says_otherwise_and_a_bare_one_is_the_next() {
        let (now, zone) = ("2027-01-03T04:00Z".parse().unwrap(), TimeZone::fixed(jiff::tz::offset(8)));
        for (typed, meant) in [
            ("18:00", "2027-01-03T10:00:00Z"),
            ("8:30", "2027-01-04T00:30:00Z"),
            ("2027-01-05 08:00", "2027-01-05T00:00:00Z"),
            ("2027-01-05 08:00+00:00", "2027-01-05T08:00:00Z"),
        ] {
            let time: HumanTime = typed.parse().unwrap();
            assert_eq!(time.resolve(now, &zone).unwrap().to_string(), meant);
            assert_eq!(time.to_string().parse(), Ok(time));
        }
        assert!(["18", "noon", "18:00+02:00", ""].iter().all(|typed| typed.parse::<HumanTime>().is_err()));
    }
}
