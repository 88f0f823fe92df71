"""Our policies and features extractors, beside SB3's."""
