import unittest

from slugs import slugify


class Slugs(unittest.TestCase):
    def test_words_are_joined_in_lower_case(self):
        self.assertEqual(slugify("Hello World"), "hello-world")

    def test_punctuation_is_dropped(self):
        self.assertEqual(slugify("  Why? Because: 42!"), "why-because-42")
