//! The topic aliases that a client has set.

struct Alias {
    number: u16,
    topic: String,
    /// Not if the publish that set it was refused.
    is_known_to_broker: bool,
}

#[derive(Default)]
pub(super) struct Aliases {
    /// By number.
    all: Vec<Alias>,
    bytes: usize,
}

impl Aliases {
    fn find(&self, number: u16) -> Result<usize, usize> {
        self.all.binary_search_by_key(&number, |alias| alias.number)
    }

    /// The topic, and whether the broker knows it.
    pub fn get(&self, number: u16) -> Option<(&str, bool)> {
        let alias = self.all.get(self.find(number).ok()?)?;
        Some((&alias.topic, alias.is_known_to_broker))
    }

    /// Notes a publish to `topic` that has this alias.
    pub fn note(&mut self, number: u16, topic: &str, is_admitted: bool) {
        let place = self.find(number).unwrap_or_else(|place| {
            self.all
                .insert(place, Alias { number, topic: String::new(), is_known_to_broker: false });
            self.bytes += size_of::<Alias>();
            place
        });
        let Some(alias) = self.all.get_mut(place) else { return };
        if alias.topic != topic {
            self.bytes = self.bytes + topic.len() - alias.topic.len();
            (alias.topic, alias.is_known_to_broker) = (topic.to_owned(), false);
        }
        alias.is_known_to_broker |= is_admitted;
    }

    pub fn heap_bytes(&self) -> usize {
        self.bytes
    }
}
