//! The pointers to ignore and to capture, as a tree that is walked along with the document.

use crate::config::Pointer;

#[derive(Default)]
pub struct Pointers<'p> {
    children: Vec<(&'p str, Pointers<'p>)>,
    pub ignored: bool,
    /// Places in the list of pointers to capture.
    pub captures: Vec<usize>,
}

impl<'p> Pointers<'p> {
    pub fn new(ignore: &'p [Pointer], capture: &'p [Pointer]) -> Self {
        let mut root = Self::default();
        ignore.iter().for_each(|pointer| root.at(pointer.steps()).ignored = true);
        for (place, pointer) in capture.iter().enumerate() {
            root.at(pointer.steps()).captures.push(place);
        }
        root
    }

    pub fn has_children(&self) -> bool {
        !self.children.is_empty()
    }

    pub fn child(&self, step: &[u8]) -> Option<&Self> {
        self.children.iter().find(|(name, _)| name.as_bytes() == step).map(|(_, child)| child)
    }

    fn at(&mut self, steps: &'p [String]) -> &mut Self {
        let Some((step, deeper)) = steps.split_first() else { return self };
        let known = self.children.iter().position(|(name, _)| name == step);
        let child = known.map_or_default(|index| self.children.swap_remove(index).1);
        self.children.push_mut((step, child)).1.at(deeper)
    }
}
