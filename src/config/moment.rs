//! A time as people write it: `18:00`, `2027-01-04 08:00`, or the same with an offset.

use std::fmt;
use std::str::FromStr;

use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HumanTime {
    Exact(Timestamp),
    Local(DateTime),
    /// The next time that the clock shows this.
    Next(Time),
}

impl HumanTime {
    pub fn resolve(self, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let local = |time: DateTime| zone.to_timestamp(time).ok();
        match self {
            Self::Exact(time) => Some(time),
            Self::Local(time) => local(time),
            Self::Next(time) => {
                let today = now.to_zoned_datetime(zone.clone()).date().to_datetime(time);
                local(today).filter(|today| *today > now).or_else(|| local(today.checked_add(1.day()).ok()?))
            }
        }
    }
}

impl FromStr for HumanTime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let typed = text.trim();
        // The parser wants two digits for the hour.
        let padded = if typed.find(':') == Some(1) { format!("0{typed}") } else { typed.to_owned() };
        let time = padded.parse().ok().filter(|_| padded.find(':') == Some(2) && !padded.contains(['+', '-']));
        let moment = padded.parse().map(Self::Exact).or_else(|_| padded.parse().map(Self::Local)).ok();
        moment.or(time.map(Self::Next)).ok_or_else(|| {
            format!(
                "`{text}` is not a time; write it like \"18:00\", \"2027-01-04 08:00\" or \"2027-01-04 08:00+08:00\""
            )
        })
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
            let moment: HumanTime = typed.parse().unwrap();
            assert_eq!(moment.resolve(now, &zone).unwrap().to_string(), meant);
            assert_eq!(moment.to_string().parse(), Ok(moment));
        }
        assert!(["18", "noon", "18:00+02:00", ""].iter().all(|typed| typed.parse::<HumanTime>().is_err()));
    }
}
