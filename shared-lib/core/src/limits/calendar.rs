//! Calendar periods. Only the service has the zone database, so only it can say when one ends.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Micros, SECOND};

const HOUR: Micros = 3600 * SECOND;
const ZONES: &[u32] = &include!(concat!(env!("OUT_DIR"), "/zones.rs"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Every {
    Hour,
    Day,
    /// From Monday.
    Week,
    Month,
}

impl Every {
    /// No such period is longer, whatever the clocks do.
    pub const fn longest(self) -> Micros {
        HOUR * match self {
            Self::Hour => 1,
            Self::Day => 26,
            Self::Week => 7 * 24 + 2,
            Self::Month => 31 * 24 + 2,
        }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Hour => "hour",
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
        }
    }
}

/// An IANA time zone, by the digest of its name that `build.rs` also makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Zone(u32);

impl Zone {
    fn of(name: &str) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(name.to_ascii_lowercase().as_bytes()) as u32)
    }
}

impl FromStr for Zone {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Some(Self::of(name)).filter(|zone| ZONES.contains(&zone.0)).ok_or_else(|| {
            format!("expected an IANA time zone such as \"Asia/Shanghai\", found {name:?}")
        })
    }
}

#[cfg(feature = "zones")]
mod database {
    use std::{collections::HashMap, ops::Range, sync::LazyLock};

    use jiff::{
        Timestamp, ToSpan,
        tz::{TimeZone, TimeZoneDatabase},
    };

    use super::{Every, HOUR, Zone};
    use crate::{Micros, SECOND};

    /// The bundled one, so that all replicas agree whatever their systems have.
    static DATABASE: LazyLock<TimeZoneDatabase> = LazyLock::new(TimeZoneDatabase::bundled);
    static NAMES: LazyLock<HashMap<Zone, String>> = LazyLock::new(|| {
        DATABASE.available().map(|name| (Zone::of(name.as_str()), name.to_string())).collect()
    });

    impl Zone {
        /// `None` for a zone that only a later release knows.
        pub fn name(self) -> Option<&'static str> {
            NAMES.get(&self).map(String::as_str)
        }

        /// The period that this moment lies in.
        pub fn period(self, every: Every, at: Micros) -> Option<Range<Micros>> {
            let zone: TimeZone = DATABASE.get(self.name()?).ok()?;
            let moment = Timestamp::from_microsecond(at.try_into().ok()?).ok()?;
            let today = zone.to_datetime(moment).date();
            let (first, length) = match every {
                // By the offset, since a clock that is set back has two hours of one name.
                Every::Hour => {
                    let offset = i64::from(zone.to_offset(moment).seconds()) * SECOND as i64;
                    let start = at.checked_sub(at.checked_add_signed(offset)? % HOUR)?;
                    return Some(start..start + HOUR);
                }
                Every::Day => (today, 1.day()),
                Every::Week => {
                    let since_monday = today.weekday().to_monday_zero_offset().days();
                    (today.checked_sub(since_monday).ok()?, 1.week())
                }
                Every::Month => (today.first_of_month(), 1.month()),
            };
            let [start, end] = [first, first.checked_add(length).ok()?]
                .map(|day| zone.to_timestamp(day.into()).ok()?.as_microsecond().try_into().ok());
            Some(start?..end?)
        }
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        fn period(zone: &str, every: Every, at: &str) -> [String; 2] {
            let at = at.parse::<Timestamp>().unwrap().as_microsecond() as Micros;
            let Range { start, end } = zone.parse::<Zone>().unwrap().period(every, at).unwrap();
            assert!(end - start <= every.longest());
            [start, end].map(|at| Timestamp::from_microsecond(at as i64).unwrap().to_string())
        }

        #[test]
        fn periods_follow_daylight_saving_and_the_ends_of_months() {
            #[rustfmt::skip]
            let cases = [
                ("UTC", Every::Month, "2028-02-29T23:59:59Z", "2028-02-01T00", "2028-03-01T00"),
                ("Asia/Shanghai", Every::Month, "2027-01-31T16:00:00Z", "2027-01-31T16", "2027-02-28T16"),
                ("America/New_York", Every::Day, "2027-03-14T12:00:00Z", "2027-03-14T05", "2027-03-15T04"),
                ("America/New_York", Every::Day, "2027-11-07T12:00:00Z", "2027-11-07T04", "2027-11-08T05"),
                ("America/New_York", Every::Hour, "2027-11-07T06:30:00Z", "2027-11-07T06", "2027-11-07T07"),
                // Midnight is skipped there.
                ("America/Santiago", Every::Day, "2026-09-06T12:00:00Z", "2026-09-06T04", "2026-09-07T03"),
                ("europe/berlin", Every::Week, "2027-03-28T21:59:59Z", "2027-03-21T23", "2027-03-28T22"),
            ];
            for (zone, every, at, start, end) in cases {
                assert_eq!(period(zone, every, at), [start, end].map(|it| format!("{it}:00:00Z")));
            }
            assert_eq!(
                period("Asia/Kathmandu", Every::Hour, "2027-01-01T00:00:00Z"),
                ["2026-12-31T23:15:00Z", "2027-01-01T00:15:00Z"]
            );
        }
    }
}
