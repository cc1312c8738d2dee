//! Tests that imports point one way: down the layers, and in no circle between files.

#![allow(clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{UseTree, visit::Visit};

/// From the top.
const LAYERS: [&str; 7] = ["simulator", "entry", "flow", "guards", "stream", "runtime", "host"];

type Module = Vec<String>;

/// Every path in a file, as it is written.
#[derive(Default)]
struct Paths(Vec<Module>);

impl Paths {
    fn add_tree(&mut self, mut path: Module, tree: &UseTree) {
        match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                self.add_tree(path, &step.tree);
            }
            UseTree::Group(group) => {
                group.items.iter().for_each(|it| self.add_tree(path.clone(), it));
            }
            UseTree::Name(last) => self.0.push([path, vec![last.ident.to_string()]].concat()),
            UseTree::Rename(_) | UseTree::Glob(_) => self.0.push(path),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(Module::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
    }

    /// In a file's own tests, `super` is the file itself.
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.ident != "tests" {
            syn::visit::visit_item_mod(self, item);
        }
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn read_files(folder: &Path, module: &Module, files: &mut BTreeMap<Module, Paths>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let mut module = module.clone();
        module
            .extend(path.file_stem().unwrap().to_str().filter(|it| *it != "mod").map(String::from));
        if path.is_dir() {
            read_files(&path, &module, files);
        } else {
            let file = syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap();
            files.entry(module).or_default().visit_file(&file);
        }
    }
}

/// Each file, with the files that it imports.
fn imports() -> BTreeMap<Module, BTreeSet<Module>> {
    let mut files = BTreeMap::new();
    for layer in LAYERS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer);
        read_files(&folder, &vec![layer.to_owned()], &mut files);
    }
    let resolve = |from: &Module, path: &Module| {
        let absolute = match &*path[0] {
            "crate" => path[1..].to_vec(),
            "super" => [&from[..from.len() - 1], &path[1..]].concat(),
            _ => [&from[..], path].concat(),
        };
        let prefixes = (1..=absolute.len()).rev().map(|length| absolute[..length].to_vec());
        prefixes.into_iter().find(|file| files.contains_key(file)).filter(|file| file != from)
    };
    let of_file = |(file, paths): (&Module, &Paths)| {
        (file.clone(), paths.0.iter().filter_map(|path| resolve(file, path)).collect())
    };
    files.iter().map(of_file).collect()
}

#[test]
fn no_layer_imports_one_above_it_and_no_guard_another() {
    let depth = |module: &Module| LAYERS.iter().position(|layer| *layer == module[0]);
    for (file, imported) in imports() {
        for other in imported {
            assert!(depth(&file) <= depth(&other), "{file:?} imports {other:?}");
            if let ([layer, guard, ..], [other_layer, other_guard, ..]) = (&file[..], &other[..]) {
                let are_guards = layer == "guards" && other_layer == "guards";
                assert!(!are_guards || guard == other_guard, "{file:?} imports {other:?}");
            }
            let serves_any_protocol =
                matches!(file.get(1).map(|it| &**it), Some("tags" | "limits" | "presence"));
            assert!(!serves_any_protocol || other[0] != "stream", "{file:?} needs an HTTP stream");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut left = imports();
    assert!(left[&vec!["flow".to_owned(), "http".to_owned()]].len() > 3, "imports are found");
    while let Some(leaf) =
        left.keys().find(|file| !left[*file].iter().any(|it| left.contains_key(it)))
    {
        left.remove(&leaf.clone());
    }
    assert!(left.is_empty(), "a circle lies among {:?}", left.keys());
}
